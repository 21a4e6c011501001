// A region's float32 product, all but the tensor cores' instructions and the staging. For each block of K a mainloop
//   calls load(), then split() for each of four steps of 16;
//   multiplies into `partial`: `low` by B's high plane and `shrunk` by its low plane for every step, and only then
//     `high` by the high plane, so that the tensor cores, which truncate as they add, make four additions at full size;
//   calls record(), best while the products run, and then add().
// After Trail::midway() blocks it calls keep_midway(), and after the last block it calls finish().
//
// Against a sparse B, a row's small values may be all that counts, so none is given up. load() then returns true, and
// the block is taken in bands of magnitude, each with a scale of its own: load_band(), keep_band(), the products and
// add(), for as long as any thread has values left.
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
  int row;  // the thread's first: lane / 4 of the warp's

  // x[r][2 * j + i] is row + 8 * r, slot 8 * j + 2 * (lane % 4) + i.
  __device__ __forceinline__ void load(float (&x)[2][16]) const {
    const int quad = threadIdx.x % 4;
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

template <int kRows>
struct AnyStagedRows {
  const uint8_t* slabs;
  int row;
  bool col_dense;

  __device__ __forceinline__ void load(float (&x)[2][16]) const {
    col_dense ? StagedRows<true, kRows>{slabs, row}.load(x) : StagedRows<false, kRows>{slabs, row}.load(x);
  }
};

template <int kCols>
class Product {
 public:
  using Accumulators = float[kCols / 2];

  __device__ __forceinline__ Product(Accumulators& acc, Trail<kCols>& trail) : acc_(acc), trail_(trail) {
#pragma unroll
    for (float& sum : acc) sum = 0.0f;
  }

  template <typename Rows>
  __device__ __forceinline__ bool load(int block, const Rows& rows, const ColumnNote* notes) {
    rows.load(x_);
    note_ = notes[threadIdx.x % kCols];
    trail_.keep_tops(block, find_scales());
    return __any_sync(kWholeWarp, note_.sparse());
  }

  template <typename Rows>
  __device__ __forceinline__ void load_band(const Rows& rows, bool first_band) {
    rows.load(x_);
    if (!first_band) keep_where([&](int r, float x) { return fabsf(x) < __uint_as_float(least_kept(r)); });
    find_scales();
  }

  // Leaves the small values out, and returns whether this thread's rows have any.
  __device__ __forceinline__ bool keep_band(int block, bool first_band) {
    if (first_band) record_column(block);
    record_units();
    __half2 least[2];
    reduce_magnitudes(least, [](__half2 x, __half2 y) { return __hmin2(x, y); });
    if (record_if_all_large(block, bits_of(least[0]) >= least_kept(0) & bits_of(least[1]) >= least_kept(1)))
      return false;
    bool has_more = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool lossy = record_row(block, r), has_lower_band = scales_[r].top > Scale::of(0).top;
      has_more |= lossy & has_lower_band;
      if (lossy & !has_lower_band) rows_[r].loss = INFINITY;
    }
    if (__any_sync(kWholeWarp, has_more)) {
      keep_where([&](int r, float x) { return !(fabsf(x) < __uint_as_float(least_kept(r))); });
    }
    return has_more;
  }

  // A's fragments for a step of 16.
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
  __device__ __forceinline__ void record(int block, const Rows& rows, const Fragments (&a)[4]) {
    record_column(block), record_units();
    exposed_norm_ = fmaxf(exposed_norm_, note_.norm());

    // Every instruction here is time taken from the tensor cores. Without zeros, the high parts tell enough.
    __half2 least = __habs2(as_half2(a[0].high[0]));
#pragma unroll
    for (int i = 1; i < 16; ++i) least = __hmin2(least, __habs2(as_half2(a[i / 4].high[i % 4])));
    if (record_if_all_large(block, __hbgt2(least, __float2half2_rn(1.0f / (1 << (kRow.spread - kScaledTop)))))) return;
    rows.load(x_);  // again, since there are too few registers to keep them
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (record_row(block, r)) rows_[r].loss += rows_[r].last_unit;
    }
  }

  __device__ __forceinline__ void add(const Accumulators& partial, const ColumnNote* notes) {
    if (__any_sync(kWholeWarp, note_.shared_scale())) {
#pragma unroll
      for (int i = 0; i < kCols / 2; ++i) {
        acc_[i] = fmaf(partial[i], rows_[i / 2 % 2].last_unit * note_.unit(), acc_[i]);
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

  __device__ __forceinline__ void keep_midway() { trail_.keep_midway(acc_); }

  // `partial` is still the last block's. Returns whether the region's scratch memory was written.
  __device__ __forceinline__ bool finish(const Region<kCols>& region, const Accumulators& partial) {
    col_.last_unit = note_.sparse() ? 0.0f : note_.unit();  // which band came last depends on the other rows
    return Audit<kCols>::run(region, rows_, trail_, col_, exposed_norm_, partial, acc_);
  }

 private:
  // Read as float16, floats' upper halves order as they do, and Hopper compares three such at once. From 2^121 on they
  // read as NaN.
  template <typename Choose>
  __device__ __forceinline__ void reduce_magnitudes(__half2 (&of_row)[2], Choose choose) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const __half2 magnitude = __habs2(as_half2(__float_as_uint(x_[i % 2][i / 2])));
      of_row[i % 2] = i < 2 ? magnitude : choose(of_row[i % 2], magnitude);
    }
  }

  // Returns the upper halves of the two rows' largest magnitudes.
  __device__ __forceinline__ uint32_t find_scales() {
    __half2 largest[2];
    reduce_magnitudes(largest, [](__half2 x, __half2 y) { return __hmax2_nan(x, y); });  // NaN has infinity's scale
    __half2 both = __highs2half2(largest[0], largest[1]);
#pragma unroll
    for (int step = 1; step < 4; step *= 2) both = __hmax2_nan(both, __shfl_xor_sync(kWholeWarp, both, step));
    scales_[0] = Scale::of(bits_of(both) << 16), scales_[1] = Scale::of(bits_of(both));
    return bits_of(both);
  }

  template <typename Keep>
  __device__ __forceinline__ void keep_where(Keep keep) {
#pragma unroll
    for (int i = 0; i < 32; ++i) x_[i % 2][i / 2] = keep(i % 2, x_[i % 2][i / 2]) ? x_[i % 2][i / 2] : 0.0f;
  }

  __device__ __forceinline__ void record_column(int block) {
    if (note_.lossy()) col_.loss += note_.unit();
    if (note_.norm() != 0.0f) col_.add_nonzero(block, note_.norm());
  }

  __device__ __forceinline__ void record_units() {
#pragma unroll
    for (int r = 0; r < 2; ++r) rows_[r].last_unit = scales_[r].unit();
  }

  // The short way, for a warp that has neither zeros nor small values.
  __device__ __forceinline__ bool record_if_all_large(int block, bool all_large) {
    if (!__all_sync(kWholeWarp, all_large)) return false;
#pragma unroll
    for (int r = 0; r < 2; ++r) rows_[r].add_nonzero(block, size(r));
    return true;
  }

  // Returns whether the row has small values.
  __device__ __forceinline__ bool record_row(int block, int r) {
    Smallest<4> smallest;
#pragma unroll
    for (const float x : x_[r]) smallest.include(x);
    const bool may_select = scales_[r].top == Scale::kOne & !smallest.is_below(Scale::kOne);
    if (smallest.exists()) rows_[r].add_nonzero(block, may_select ? 1.0f : size(r));
    return smallest.is_below(least_kept(r));
  }

  __device__ uint32_t least_kept(int row) const { return scales_[row].binades_down(kRow.spread); }
  static __device__ uint32_t bits_of(const __half2& pair) { return reinterpret_cast<const uint32_t&>(pair); }
  // Just over a power of two, so that it is never 1.
  __device__ float size(int row) const { return __uint_as_float(scales_[row].top) * 1.001f; }
  static __device__ __half2 as_half2(const uint32_t& bits) { return reinterpret_cast<const __half2&>(bits); }

  Accumulators& acc_;
  Trail<kCols>& trail_;
  float x_[2][16];
  Scale scales_[2] = {};
  LineHistory rows_[2], col_;
  float exposed_norm_ = 0.0f;  // the column's greatest in a block where rows may be lossy
  ColumnNote note_;
};

}  // namespace fusedops::split
