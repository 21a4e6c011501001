// Computes chosen elements of a region again, by float32 multiply-adds from the operands in global memory.
//
// Each block of K is summed in order, and then the blocks' sums are. The two ways below share that order, so an
// element's bits do not depend on how many others need repair.
#pragma once

#include "region.cuh"

namespace fusedops::split {

// Bit i is clear if the line is zero in every block whose number is i modulo 32. Results that need repair are mostly
// those of sparse lines, whose few terms give them little mass. A line that is not finite, against which not even zeros
// may be skipped, has no bit set.
using BlockMask = uint32_t;

template <int kCols>
class Repair {
  static constexpr int kCount = kCols / 2;
  static constexpr int kSlabK = 8,
                       kPitch = kRegionRows + kCols + 4;  // a slab is [k][rows, then columns]
  static_assert(kSlabK * kPitch * sizeof(float) <= kScratchBytes);
  // Times on an H100, in units of one block of one dot product: to start on one, for a block of which neither line is
  // dense, and for a block of all_at_once().
  static constexpr int kDotStartCost = 6, kStridedCost = 3, kSlabsCost = 12 + kCols / 16;

 public:
  // Bit i of `chosen` stands for the thread's accumulator i. `col_mask(col)` gives a column's BlockMask. Every thread
  // of the region calls this.
  template <typename ColMask>
  static __device__ __forceinline__ void run(const Region<kCols>& region, uint64_t chosen,
                                             const BlockMask (&row_masks)[2], ColMask col_mask, float (&acc)[kCount]) {
    if (!region.row(region.row_of(0)).exists) chosen &= 0xcccccccccccccccc;
    if (!region.row(region.row_of(2)).exists) chosen &= 0x3333333333333333;
    const auto mask_of_first = [&](uint64_t elements) {
      const int index = max(__ffsll(elements) - 1, 0);
      const BlockMask row = index & 2 ? row_masks[1] : row_masks[0], col = col_mask(region.col_of(index));
      return row && col ? row & col : ~0u;
    };
    const int laps = ceil_div(region.tile.blocks, 32);
    const int block_cost = region.job.a.col_stride > 1 && region.job.b.col_stride > 1 ? kStridedCost : 1;
    uint32_t dot_cost = 0;
    for (uint64_t rest = chosen; rest; rest &= rest - 1) {
      dot_cost +=
          kDotStartCost + block_cost * min(min(__popc(mask_of_first(rest)) * laps, region.tile.blocks), 1 << 18);
    }
    if (region.any(__reduce_add_sync(kWholeWarp, dot_cost) / kSlabsCost > region.tile.blocks)) {
      return all_at_once(region, chosen, acc);
    }
    while (const uint32_t lanes = __ballot_sync(kWholeWarp, chosen != 0)) {
      const int owner = __ffs(lanes) - 1, index = __shfl_sync(kWholeWarp, __ffsll(chosen) - 1, owner);
      const BlockMask mask = __shfl_sync(kWholeWarp, mask_of_first(chosen), owner);
      const Line col = region.col(region.col_of(index, owner));
      const float sum = dot(region.row(region.row_of(index, owner)), col, region.k(), col.exists ? mask : 0, laps);
      const int own_index = owner == threadIdx.x % 32 ? index : -1;
#pragma unroll
      for (int i = 0; i < kCount; ++i) acc[i] = i == own_index ? sum : acc[i];
      if (own_index >= 0) chosen &= chosen - 1;
    }
    region.meet();  // the masks lie in scratch memory
  }

 private:
  // By a whole warp. Its lanes take the blocks of `mask` in turn.
  static __device__ __forceinline__ float dot(const Line& row, const Line& col, int64_t k, BlockMask mask, int laps) {
    constexpr int kAtOnce = 32;
    const int per_lap = __popc(mask);
    float total = 0.0f;
#pragma unroll 1
    for (int item = threadIdx.x % 32; item / 32 * 32 < per_lap * laps; item += 32) {
      const int64_t first = int64_t{item / per_lap * 32 + int(__fns(mask, 0, item % per_lap + 1))} * kBlockK;
      const float *a = row.data + first * row.stride, *b = col.data + first * col.stride;
      int remaining = max(min(k - first, int64_t{kBlockK}), int64_t{0});
      float sum = 0.0f;
#pragma unroll 1
      for (int part = 0; part < kBlockK / kAtOnce; ++part, remaining -= kAtOnce) {
        float x[kAtOnce], y[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i, a += row.stride, b += col.stride) {
          x[i] = load_if(i < remaining, a), y[i] = load_if(i < remaining, b);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) sum = fmaf(x[i], y[i], sum);
      }
#pragma unroll
      for (int lane = 0; lane < 32; ++lane) total += __shfl_sync(kWholeWarp, sum, lane);
    }
    return total;
  }

  // A thread's share of copying kLines lines into slabs. Lanes run along the operand's dense axis.
  template <int kLines>
  class SlabCopy {
    static constexpr int kCopies = kLines * kSlabK / kRegionThreads;

   public:
    template <typename LineOf>
    __device__ __forceinline__ SlabCopy(const Operand& operand, int first_line, LineOf line_of)
        : step_(kSlabK * operand.col_stride) {
      const bool col_dense = is_col_dense(operand.layout);
      const int thread = Region<kCols>::thread(), line = col_dense ? thread % kLines : thread / kSlabK;
      const int line_step = col_dense ? 0 : kRegionThreads / kSlabK;
      k_ = col_dense ? thread / kLines : thread % kSlabK, k_step_ = col_dense ? kRegionThreads / kLines : 0;
      target_ = k_ * kPitch + first_line + line, target_step_ = k_step_ * kPitch + line_step;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        // A line that does not exist repeats the first; its results are never stored.
        const Line own = line_of(line + i * line_step), source = own.exists ? own : line_of(0);
        sources_[i] = source.data + (k_ + i * k_step_) * source.stride;
      }
    }

    // Starts on the next slab, of which `valid` values of K exist.
    __device__ __forceinline__ void start(float* slab, int valid) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        cp_async<4>(slab + target_ + i * target_step_, sources_[i], k_ + i * k_step_ < valid ? 4 : 0);
        sources_[i] += step_;
      }
    }

   private:
    const float* sources_[kCopies];
    const int64_t step_;
    int k_, k_step_, target_, target_step_;
  };

  // A plain tiled product. Two lanes pool their rows and each takes half of the columns, which nearly halves the loads.
  static __device__ __forceinline__ void all_at_once(const Region<kCols>& region, uint64_t chosen,
                                                     float (&acc)[kCount]) {
    SlabCopy<kRegionRows> rows(region.job.a, 0, [&](int i) { return region.row(i); });
    SlabCopy<kCols> cols(region.job.b, kRegionRows, [&](int i) { return region.col(i); });
    float *slab = static_cast<float*>(region.scratch[0]), *next = static_cast<float*>(region.scratch[1]);
    int64_t unfetched = region.k();
    const auto fetch = [&] {
      const int valid = min(unfetched, int64_t{kSlabK});
      rows.start(next, valid), cols.start(next, valid);
      cp_async_commit();
      unfetched -= kSlabK;
    };
    // Shared memory serves neighbouring lanes that read the same words at once, so bits 0 and 3 of a lane change
    // places.
    const int lane = threadIdx.x % 32;
    const auto worker_for = [](int lane) { return lane & 0b10110 | (lane & 1) << 3 | (lane & 8) >> 3; };
    const int row = region.row_of(0, worker_for(lane));
    const int col = kRegionRows + row % 2 * 8 + region.col_of(0, worker_for(lane));
#pragma unroll
    for (int i = 0; i < kCount; ++i) acc[i] = chosen >> i & 1 ? 0.0f : acc[i];
    fetch();
#pragma unroll 1
    for (int block = 0; block < region.tile.blocks; ++block) {
      float even_row[kCount / 2] = {}, odd_row[kCount / 2] = {};
#pragma unroll 1
      for (int step = 0; step < kBlockK / kSlabK; ++step) {
        cp_async_wait<0>();
        region.meet();
        float* const used = slab;
        slab = next, next = used;
        fetch();
#pragma unroll
        for (int k = 0; k < kSlabK; ++k) {
          const float* lines = slab + k * kPitch;
#pragma unroll
          for (int i = 0; i < kCount / 2; ++i) {
            const float2 b = *reinterpret_cast<const float2*>(lines + col + i / 4 * 16);
            const float2 a = *reinterpret_cast<const float2*>(lines + row / 2 * 2 + i / 2 % 2 * 8);
            even_row[i] = fmaf(a.x, i % 2 ? b.y : b.x, even_row[i]);
            odd_row[i] = fmaf(a.y, i % 2 ? b.y : b.x, odd_row[i]);
          }
        }
      }
      const bool odd = lane & 4;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const float near = __shfl_sync(kWholeWarp, odd ? odd_row[i] : even_row[i], worker_for(lane));
        const float far = __shfl_sync(kWholeWarp, odd ? even_row[i] : odd_row[i], worker_for(lane ^ 4));
        const int first = i / 4 * 8 + i % 4, second = first + 4;
        if (chosen >> first & 1) acc[first] += odd ? far : near;
        if (chosen >> second & 1) acc[second] += odd ? near : far;
      }
    }
    cp_async_wait<0>();
    region.meet();
  }
};

}  // namespace fusedops::split
