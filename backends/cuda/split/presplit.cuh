// The split form of a float32 B, which a pass of its own writes and the split mainloops read.
//
// For each tile of columns and each block of K there is one record, laid out as a stage wants it:
//   high[cols][64], low[cols][64]   float16, each a swizzled slab, with K in the order of k_in_slot()
//   ColumnNote[cols]
#pragma once

#include "../launch.h"
#include "../scheduler.cuh"
#include "parts.cuh"

namespace fusedops::split {

// What a mainloop needs to know of one block of a column, in one word, since a stage has room for no more.
class ColumnNote {
 public:
  ColumnNote() = default;
  __device__ ColumnNote(Scale scale, float norm, bool lossy, bool shared_scale, bool sparse) {
    const uint32_t short_norm = (__float_as_uint(fminf(norm, INFINITY)) + 0xffff) >> 16;
    bits_ = uint32_t{shared_scale} << 31 | __float_as_uint(scale.unit()) | sparse << 17 | lossy << 16 | short_norm;
  }

  __device__ float unit() const { return __uint_as_float(bits_ & 0x7f800000); }
  // The sum of the magnitudes, rounded up.
  __device__ float norm() const { return __uint_as_float(bits_ << 16); }
  __device__ bool lossy() const { return bits_ & 1 << 16; }
  // Some column of the record is largely zeros, or next to it.
  __device__ bool sparse() const { return bits_ & 1 << 17; }
  // Every column of the record has this unit, which makes adding a block's product cheaper.
  __device__ bool shared_scale() const { return bits_ >> 31; }

 private:
  uint32_t bits_;
};

struct Presplit {
  uint8_t* records;
  int cols, col_tiles, blocks;
  bool batched;

  __host__ __device__ int record_bytes() const { return cols * (2 * 128 + sizeof(ColumnNote)); }
  __device__ uint8_t* record(int64_t batch, int col_tile, int block) const {
    return records + (((batched ? batch : 0) * col_tiles + col_tile) * blocks + block) * record_bytes();
  }
  template <int kCols>
  __device__ const uint8_t* first_record(const Tile& tile, bool gated) const {
    return record(tile.b_batch, uint64_t(tile.col) * (gated ? 2 : 1) / kCols, tile.first_block);
  }
};

// Which of a block's 64 values of K the tensor cores see in `slot`. Any order gives the same product. This one lets a
// thread fetch its slots of an A with dense rows in 16-byte loads, free of bank conflicts.
__device__ __forceinline__ int k_in_slot(int slot, bool col_dense_a) {
  return col_dense_a ? slot : (slot & 0b100001) | (slot & 0b000110) << 2 | (slot & 0b011000) >> 2;
}

// Launches the pass, for tiles of 16, 32, 64 or 128 columns.
Status presplit(const Launch& launch, const Job& job, const Plan& plan, Presplit& result);

}  // namespace fusedops::split
