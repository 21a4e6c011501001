// Lets a warp find the groups of its own rows, so that a short grouped product needs no pass before it.
#pragma once

#include "../job.h"
#include "../ptx.cuh"

namespace fusedops::portable {

// The rows that each group would have if they were dealt out evenly. That is the best guess at where a group lies until
// the offsets have come, which takes as long as the operands do.
inline int64_t even_share(const Job& job) { return ceil_div(job.a.extent, job.groups); }

// Since each offset is clamped to the one before it, a row belongs to the first group whose offset lies past it, or to
// `job.groups` if none does. Offsets may be out of order, so they cannot be bisected. A cursor moves only forwards.
class GroupCursor {
 public:
  // The block's kThreads threads together skip the groups before `row`.
  template <int kThreads>
  __device__ __forceinline__ void start(const Job& job, int row, uint32_t thread) {
    constexpr int kRound = 2048, kPerLine = 32;
    __shared__ uint32_t of_warps[kThreads / 32];
    const uint32_t groups = job.groups;
    const int64_t later = kRound + (int64_t{blockIdx.x} * kThreads + thread) * kPerLine;
    if (later < groups) prefetch_l2(job.offsets + later);
    first_ = groups;
#pragma unroll 1
    for (uint32_t own = thread; own < first_; own += kRound) {
      int ends[kRound / kThreads];
#pragma unroll
      for (int i = 0; i < kRound; i += kThreads) ends[i / kThreads] = load_if(i < groups - own, job.offsets + own + i);
#pragma unroll
      for (int i = kRound - kThreads; i >= 0; i -= kThreads) first_ = ends[i / kThreads] > row ? own + i : first_;
    }
    first_ = __reduce_min_sync(kWholeWarp, first_);
    if (thread % 32 == 0) of_warps[thread / 32] = first_;
    __syncthreads();
#pragma unroll
    for (const uint32_t of_warp : of_warps) first_ = min(first_, of_warp);
    load(job);
  }

  struct Group {
    uint32_t index, end;  // the end may lie past the last row
  };

  // For a whole warp, with the same row.
  __device__ __forceinline__ Group seek(const Job& job, int row) {
    uint32_t lanes;
    while (!(lanes = __ballot_sync(kWholeWarp, end_ > row))) first_ += 32, load(job);
    const int lane = __ffs(lanes) - 1;
    return {first_ + lane, uint32_t(__shfl_sync(kWholeWarp, end_, lane))};
  }

  // The same for rows that rise from lane to lane. It gives each lane its own row's group.
  __device__ __forceinline__ uint32_t seek_each(const Job& job, int row) {
    const Group first = seek(job, __shfl_sync(kWholeWarp, row, 0));
    uint32_t own = first.index;
    for (bool found = uint32_t(row) < first.end; !__all_sync(kWholeWarp, found); first_ += 32) {
      load(job);
      int end = end_, lane = 0;  // clamped to those before it, so that the lanes' can be bisected
#pragma unroll
      for (int step = 1; step < 32; step *= 2) end = max(end, __shfl_up_sync(kWholeWarp, end, step));
#pragma unroll
      for (int step = 16; step > 0; step /= 2) lane += __shfl_sync(kWholeWarp, end, lane + step - 1) <= row ? step : 0;
      const bool is_here = __shfl_sync(kWholeWarp, end, 31) > row;
      if (!found) own = first_ + lane, found = is_here;
    }
    return own;
  }

 private:
  __device__ __forceinline__ void load(const Job& job) {
    const uint32_t group = first_ + threadIdx.x % 32;
    end_ = group < job.groups ? job.offsets[group] : INT32_MAX;
  }

  // The lanes hold the offsets of the groups from the first on.
  uint32_t first_;
  int end_;
};

}  // namespace fusedops::portable
