// Computes chosen elements of a region again, by float32 multiply-adds from the operands in global memory.
//
// K is dealt out, a block at a time, to 32 strands. Each strand is summed in order, and then the strands' sums are. The
// two ways below share that order, so an element's bits do not depend on how many others need repair.
#pragma once

#include "region.cuh"

namespace fusedops::split {

constexpr int kStrands = 32;

// Bit i is clear if the line is zero throughout strand i. Results that need repair are mostly those of sparse lines,
// whose few terms give them little mass. A line that is not finite, against which not even zeros may be skipped, has no
// bit set.
using StrandMask = uint32_t;

template <int kCols>
class Repair {
  static constexpr int kCount = kCols / 2;
  static constexpr int kSlabK = 8,
                       kPitch = kRegionRows + kCols + 4;  // a slab is [k][rows, then columns]
  static_assert(kSlabK * kPitch * sizeof(float) <= kScratchBytes);

  // So many whole dot products take as long as all_at_once() on an H100. A line that is not dense costs more.
  static constexpr int kMostDotProducts = 8 + kCols / 8;
  static __device__ int most_dot_products(const Job& job) {
    return 2 * kMostDotProducts / (2 + (job.a.col_stride > 1) + (job.b.col_stride > 1));
  }

  // One strand of one element, and then its sum.
  union Task {
    struct {
      uint8_t row, col, strand;
    };
    float sum;
  };
  struct TaskList {
    int count;
    Task tasks[kMostDotProducts * kStrands];
  };
  static_assert(sizeof(TaskList) <= kScratchBytes);

 public:
  // Bit i of `chosen` stands for the thread's accumulator i. `col_mask(col)` gives a column's StrandMask, and may read
  // the first scratch buffer. Every thread of the region calls this.
  template <typename ColMask>
  static __device__ __forceinline__ void run(const Region<kCols>& region, uint64_t chosen,
                                             const StrandMask (&row_masks)[2], ColMask col_mask, float (&acc)[kCount]) {
    if (!region.row(region.row_of(0)).exists) chosen &= 0xcccccccccccccccc;
    if (!region.row(region.row_of(2)).exists) chosen &= 0x3333333333333333;
    const int strands = min(region.tile.blocks, kStrands);
    const auto for_each_chosen = [&](auto body) {
#pragma unroll 1
      for (uint64_t rest = chosen; rest; rest &= rest - 1) {
        const int index = __ffsll(rest) - 1;
        const StrandMask row = index & 2 ? row_masks[1] : row_masks[0], col = col_mask(region.col_of(index));
        body(index, row && col ? row & col : ~0u >> (kStrands - strands));
      }
    };
    TaskList& list = *static_cast<TaskList*>(region.scratch[1]);
    int own_count = 0;
    for_each_chosen([&](int, StrandMask mask) { own_count += __popc(mask); });
    region.meet();
    if (region.thread() == 0) list.count = 0;
    region.meet();
    Task* const own_tasks = list.tasks + atomicAdd(&list.count, own_count);
    region.meet();
    const int count = list.count;
    if (region.any(count > most_dot_products(region.job) * strands)) return all_at_once(region, chosen, acc);

    Task* task = own_tasks;
    for_each_chosen([&](int index, StrandMask mask) {
      for (; mask; mask &= mask - 1) {
        *task++ = {{uint8_t(region.row_of(index)), uint8_t(region.col_of(index)), uint8_t(__ffs(mask) - 1)}};
      }
    });
    region.meet();
#pragma unroll 1
    for (int i = region.thread(); i < count; i += kRegionThreads) list.tasks[i].sum = sum_strand(region, list.tasks[i]);
    region.meet();
    task = own_tasks;
    for_each_chosen([&](int index, StrandMask mask) {
      float total = 0.0f;
      for (; mask; mask &= mask - 1) total += task++->sum;
#pragma unroll
      for (int i = 0; i < kCount; ++i) acc[i] = i == index ? total : acc[i];
    });
    region.meet();
  }

 private:
  static __device__ __forceinline__ float sum_strand(const Region<kCols>& region, Task task) {
    constexpr int kAtOnce = 32;
    const Line row = region.row(task.row), col = region.col(task.col);
    const int64_t end = col.exists ? region.k() : 0;
    float sum = 0.0f;
#pragma unroll 1
    for (int64_t first = task.strand * kBlockK; first < end; first = next_in_strand(first, kAtOnce)) {
      const float *a = row.data + first * row.stride, *b = col.data + first * col.stride;
      const int valid = min(end - first, int64_t{kAtOnce});
      float x[kAtOnce], y[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, a += row.stride, b += col.stride) {
        x[i] = load_if(i < valid, a), y[i] = load_if(i < valid, b);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) sum = fmaf(x[i], y[i], sum);
    }
    return sum;
  }

  static __device__ int64_t next_in_strand(int64_t k, int step) {
    return k + step + ((k + step) % kBlockK ? 0 : (kStrands - 1) * kBlockK);
  }

  // A thread's share of copying kLines lines into slabs. Lanes run along the operand's dense axis.
  template <int kLines>
  class SlabCopy {
    static constexpr int kCopies = kLines * kSlabK / kRegionThreads;

   public:
    template <typename LineOf>
    __device__ __forceinline__ SlabCopy(const Operand& operand, int first_line, LineOf line_of)
        : stride_(operand.col_stride) {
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

    // Starts on the slab at `first`, of which `valid` values of K exist.
    __device__ __forceinline__ void start(float* slab, int64_t first, int valid) const {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        cp_async<4>(slab + target_ + i * target_step_, sources_[i] + first * stride_, k_ + i * k_step_ < valid ? 4 : 0);
      }
    }

   private:
    const float* sources_[kCopies];
    const int64_t stride_;
    int k_, k_step_, target_, target_step_;
  };

  // A plain tiled product. Two lanes pool their rows and each takes half of the columns, which nearly halves the loads.
  static __device__ __forceinline__ void all_at_once(const Region<kCols>& region, uint64_t chosen,
                                                     float (&acc)[kCount]) {
    SlabCopy<kRegionRows> rows(region.job.a, 0, [&](int i) { return region.row(i); });
    SlabCopy<kCols> cols(region.job.b, kRegionRows, [&](int i) { return region.col(i); });
    float *slab = static_cast<float*>(region.scratch[0]), *next = static_cast<float*>(region.scratch[1]);
    const int64_t end = region.k();
    const auto fetch = [&](int64_t first) {
      const int valid = min(end - first, int64_t{kSlabK});
      rows.start(next, first, valid), cols.start(next, first, valid);
      cp_async_commit();
    };
    // Shared memory serves neighbouring lanes that read the same words at once, so bits 0 and 3 of a lane change
    // places.
    const int lane = threadIdx.x % 32;
    const auto worker_for = [](int lane) { return lane & 0b10110 | (lane & 1) << 3 | (lane & 8) >> 3; };
    const int row = region.row_of(0, worker_for(lane));
    const int col = kRegionRows + row % 2 * 8 + region.col_of(0, worker_for(lane));
#pragma unroll
    for (int i = 0; i < kCount; ++i) acc[i] = chosen >> i & 1 ? 0.0f : acc[i];
    fetch(0);
#pragma unroll 1
    for (int strand = 0; strand < min(region.tile.blocks, kStrands); ++strand) {
      float even_row[kCount / 2] = {}, odd_row[kCount / 2] = {};
#pragma unroll 1
      for (int64_t first = strand * kBlockK; first < end;) {
        cp_async_wait<0>();
        region.meet();
        float* const used = slab;
        slab = next, next = used;
        first = next_in_strand(first, kSlabK);
        fetch(first < end ? first : (strand + 1) * kBlockK);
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
