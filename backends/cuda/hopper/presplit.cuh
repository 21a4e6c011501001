// The split form of a float32 B operand, which a pass of its own writes and the split mainloop reads.
//
// For each tile of columns and each 64 of K there is one record, laid out as a stage wants it:
//   high[cols][64] float16, swizzled    value / scale, rounded
//   low[cols][64]  float16, swizzled    the remainder times 2^11
//   scale[cols]    float32              a power of two that puts the record's largest value in [2^14, 2^15)
// One scale for all makes the mainloop cheaper, but a column with values too small for it gets its own.
// A column that cannot be split without loss has scale 0, and the upper and lower 16 bits of its values in the planes.
// A record is even if no column has more than kEvenExceptions values over kEvenSpread binades under its largest. It
// says so by the sign of its scales, which the planes make up for.
#pragma once

#include "../launch.h"
#include "../magnitudes.cuh"
#include "ptx.cuh"

namespace fusedops::hopper {

constexpr int kSplitBlockK = 64;
constexpr int kScaledTop = 14;
constexpr float kLowGain = 2048.0f;
constexpr int kEvenSpread = 6, kEvenExceptions = 12;

__device__ __forceinline__ bool is_even(float scale) { return scale < 0.0f; }

struct Presplit {
  uint8_t* records;
  int cols, col_tiles, blocks;
  bool batched;

  __host__ __device__ int record_bytes() const { return cols * (2 * 128 + 4); }
  __device__ uint8_t* record(int64_t batch, int col_tile, int block) const {
    return records + (((batched ? batch : 0) * col_tiles + col_tile) * blocks + block) * record_bytes();
  }
};

// Which of a block's 64 values of K the tensor cores see in `slot`. Any order gives the same product. This one lets a
// thread fetch its slots of an A with dense rows in 16-byte loads, free of bank conflicts.
__device__ __forceinline__ int k_in_slot(int slot, bool col_dense_a) {
  return col_dense_a ? slot : (slot & 0b100001) | (slot & 0b000110) << 2 | (slot & 0b011000) >> 2;
}

Status presplit(const Launch& launch, const Job& job, int tile_cols, Presplit& result);

}  // namespace fusedops::hopper
