// Only the device knows where a product's groups end. This pass scans the offsets once, so that a thread block finds
// the group of any tile with one load. Each of its own blocks scans them all, and lists a share of the tiles.
#include <cub/block/block_scan.cuh>

#include "../common/divisor.cuh"
#include "launch.h"

namespace fusedops {
namespace {

constexpr int kThreads = 512, kPerThread = 8, kRound = kThreads * kPerThread, kMaxBlocks = 32;

struct Params {
  const int32_t* offsets;
  GroupSpan* spans;
  int groups, extent, count;
  Divisor tile;
  bool one_each;  // a group has one span, whatever its size
};

__global__ void __launch_bounds__(kThreads) list_spans(const __grid_constant__ Params params) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scans[2];
  __shared__ int ends[kRound + 1], tile_ends[kRound + 1];  // entry 0 is of the group before the round
  const int own = threadIdx.x * kPerThread, rank = blockIdx.x * kThreads + threadIdx.x, step = gridDim.x * kThreads;
  int begin = 0, first_tile = 0;
  wait_and_launch_dependents();
  // The rows after the last group form one more.
  for (int64_t first = 0; first <= params.groups; first += kRound) {
    const int count = min(params.groups + 1 - first, int64_t{kRound});
    int end[kPerThread], tiles[kPerThread], last = begin;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int64_t group = first + own + i;
      end[i] = last = max(last, group < params.groups ? min(params.offsets[group], params.extent) : params.extent);
    }
    int before, round_end, round_tiles, sum = 0;
    Scan(scans[0]).ExclusiveScan(last, before, begin, [](int x, int y) { return max(x, y); }, round_end);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int size = max(end[i] - before, 0);
      ends[own + i + 1] = before += size;
      tiles[i] = sum += params.one_each ? own + i < count : params.tile.quotient(size + params.tile.value - 1);
    }
    Scan(scans[1]).ExclusiveSum(sum, before, round_tiles);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) tile_ends[own + i + 1] = first_tile + before + tiles[i];
    if (threadIdx.x == 0) ends[0] = begin, tile_ends[0] = first_tile;
    __syncthreads();
    begin = round_end;
    const int end_tile = min(first_tile + round_tiles, params.count);
    for (int tile = first_tile + rank; tile < end_tile; tile += step) {
      int group = 0;  // the last that starts no later than the tile
      for (int leap = 1 << 31 - __clz(count); leap > 0; leap /= 2) {
        if (group + leap < count && tile_ends[group + leap] <= tile) group += leap;
      }
      params.spans[tile] = {int(first + group), ends[group], ends[group + 1], tile_ends[group]};
    }
    first_tile = end_tile;
    __syncthreads();
  }
  for (int tile = first_tile + rank; tile < params.count; tile += step) params.spans[tile] = {-1};
}

}  // namespace

Status list_group_spans(const Launch& launch, Job& job, int tile_extent) {
  if (!job.offsets) return nullptr;
  const int count = job.groups_along_k ? job.groups : most_group_tiles(job, tile_extent);
  void* spans;
  FUSEDOPS_TRY(launch.scratch(count * sizeof(GroupSpan), spans));
  job.spans = static_cast<GroupSpan*>(spans);
  const Params params{job.offsets, static_cast<GroupSpan*>(spans), job.groups,        int(grouped_extent(job)),
                      count,       Divisor::of(tile_extent),       job.groups_along_k};
  return launch_kernel<list_spans>(launch, {std::min(ceil_div(count, kThreads), kMaxBlocks), kThreads}, params);
}

}  // namespace fusedops
