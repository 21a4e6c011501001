// A region's float32 product, all but the tensor cores' instructions and the staging. For each block of K a mainloop
//   calls load(), then split() for each of four steps of 16;
//   multiplies into `partial`: `low` by B's high plane and `shrunk` by its low plane for every step, and only then
//     `high` by the high plane, so that the tensor cores, which truncate as they add, make four additions at full size;
//   calls record(), best while the products run, and then add().
// After the last block it calls finish().
#pragma once

#include "audit.cuh"
#include "presplit.cuh"

namespace fusedops::split {

// A's fragments for one step.
struct Fragments {
  uint32_t high[4], low[4], shrunk[4];
};

// A warp's 16 rows of a block of A that lies in swizzled slabs: two of [kRows][32] if its rows are dense, and kRows /
// 32 of [64][32] if its columns are.
template <bool kColDense, int kRows>
struct StagedRows {
  const uint8_t* slabs;
  int first_row;

  // x[r][2 * j + i] is row lane / 4 + 8 * r, slot 8 * j + 2 * (lane % 4) + i.
  __device__ __forceinline__ void load(float (&x)[2][16]) const {
    const int lane = threadIdx.x % 32, row = first_row + lane / 4, quad = lane % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < 16; i += kColDense ? 1 : 4) {
        if constexpr (kColDense) {
          const uint8_t* slab = slabs + (row / 32 * kBlockK + i / 2 * 8) * 128;
          x[r][i] = *reinterpret_cast<const float*>(slab + in_slab(2 * quad + i % 2, (row + 8 * r) % 32 * 4));
        } else {
          const uint8_t* slab = slabs + (i / 8 * kRows + 8 * r) * 128;
          const float4 run = *reinterpret_cast<const float4*>(slab + in_slab(row, 32 * quad + i % 8 * 4));
          x[r][i] = run.x, x[r][i + 1] = run.y, x[r][i + 2] = run.z, x[r][i + 3] = run.w;
        }
      }
    }
  }
};

template <int kCols>
class Product {
 public:
  using Accumulators = float[kCols / 2];

  __device__ __forceinline__ explicit Product(Accumulators& acc) : acc_(acc) {
#pragma unroll
    for (float& sum : acc) sum = 0.0f;
  }

  template <typename Rows>
  __device__ __forceinline__ void load(const Rows& rows) {
    rows.load(x_);
    // Read as float16, floats' upper halves order as they do, and Hopper finds the greatest of three such at once. From
    // 2^121 on they read as NaN, which gives the scale of infinity.
    __half2 largest[2];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const __half2 magnitude = __habs2(as_half2(__float_as_uint(x_[i % 2][i / 2])));
      largest[i % 2] = i < 2 ? magnitude : __hmax2_nan(largest[i % 2], magnitude);
    }
    __half2 both = __highs2half2(largest[0], largest[1]);
#pragma unroll
    for (int step = 1; step < 4; step *= 2) both = __hmax2_nan(both, __shfl_xor_sync(kWholeWarp, both, step));
    const uint32_t bits = reinterpret_cast<const uint32_t&>(both);
    scales_[0] = Scale::of(bits << 16), scales_[1] = Scale::of(bits);
  }

  __device__ __forceinline__ void split(int step, Fragments& a) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = &x_[i % 2][4 * step + i / 2 * 2];
      split_pair(pair[0], pair[1], scales_[i % 2].gain(), a.high[i], a.low[i]);
      reinterpret_cast<__half2&>(a.shrunk[i]) = __hmul2(as_half2(a.high[i]), __float2half2_rn(1 / kLowGain));
    }
  }

  // Adds the block to the histories of the thread's two rows and one column.
  template <typename Rows>
  __device__ __forceinline__ void record(int block, const Rows& rows, const Fragments (&a)[4],
                                         const ColumnNote* notes) {
    const ColumnNote note = notes[threadIdx.x % kCols];
    col_.last_unit = note.unit();
    if (note.lossy()) col_.loss += note.unit();
    if (note.norm() != 0.0f) col_.add_nonzero(block, note.norm(), note.norm() == 1.0f);
    shared_scale_ = __any_sync(kWholeWarp, note.shared_scale());

    // Every instruction here is time taken from the tensor cores. Without zeros, the high parts tell enough.
    __half2 least = __habs2(as_half2(a[0].high[0]));
#pragma unroll
    for (int i = 1; i < 16; ++i) least = __hmin2(least, __habs2(as_half2(a[i / 4].high[i % 4])));
    const bool all_large = __hbgt2(least, __float2half2_rn(1.0f / (1 << (kRow.spread - kScaledTop))));
#pragma unroll
    for (int r = 0; r < 2; ++r) rows_[r].last_unit = scales_[r].unit();
    if (__all_sync(kWholeWarp, all_large)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) rows_[r].add_nonzero(block, __uint_as_float(scales_[r].top), false);
      return;
    }
    rows.load(x_);  // again, since there are too few registers to keep them
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Smallest<4> smallest;
#pragma unroll
      for (const float x : x_[r]) smallest.include(x);
      if (smallest.is_below(scales_[r].binades_down(kRow.spread))) rows_[r].loss += rows_[r].last_unit;
      const bool may_select = scales_[r].top == Scale::kOne & !smallest.is_below(Scale::kOne);
      if (smallest.exists()) rows_[r].add_nonzero(block, __uint_as_float(scales_[r].top), may_select);
    }
  }

  __device__ __forceinline__ void add(const Accumulators& partial, const ColumnNote* notes) {
    if (shared_scale_) {
#pragma unroll
      for (int i = 0; i < kCols / 2; ++i) {
        acc_[i] = fmaf(partial[i], rows_[i / 2 % 2].last_unit * col_.last_unit, acc_[i]);
      }
    } else {
      struct alignas(8) Pair {
        ColumnNote of[2];
      };
#pragma unroll
      for (int i = 0; i < kCols / 2; ++i) {
        const Pair pair = reinterpret_cast<const Pair*>(notes)[i / 4 * 4 + threadIdx.x % 4];
        acc_[i] = fmaf(partial[i], rows_[i / 2 % 2].last_unit * pair.of[i % 2].unit(), acc_[i]);
      }
    }
  }

  // `partial` is still the last block's. Returns whether the region's scratch memory was written.
  __device__ __forceinline__ bool finish(const Region<kCols>& region, const Accumulators& partial) {
    return Audit<kCols>::run(region, rows_, col_, partial, acc_);
  }

 private:
  static __device__ __half2 as_half2(const uint32_t& bits) { return reinterpret_cast<const __half2&>(bits); }

  Accumulators& acc_;
  float x_[2][16];
  Scale scales_[2];
  LineHistory rows_[2], col_;
  bool shared_scale_;
};

}  // namespace fusedops::split
