// The portable kernel, for sm_80 and newer. A thread block computes one tile.
//
// A mainloop is built from the job, the tile, its range of K and the shared memory. start() issues its first copies,
// multiply() does the rest and frees the shared memory, and share() serves the epilogue.
#pragma once

#include "../launch.h"
#include "epilogue.cuh"
#include "tile_loader.cuh"

namespace fusedops::portable {

// The first read of each 64 bytes of these costs a small product about 70 ns, so the usual path keeps off the schedule.
template <typename Prepared>
struct Params {
  bool grid_is_tiles;  // x, y and z count columns, rows and batches
  Finish finish;
  Job job;
  Prepared prepared;  // what an earlier pass has left for the mainloop
  Schedule schedule;
};

template <typename S, typename Prepared>
__device__ __forceinline__ bool find_tile(const Params<Prepared>& params, Tile& tile, KRange& k) {
  const Job& job = params.job;
  if (!rarely(!params.grid_is_tiles)) {
    tile = {int64_t{blockIdx.y} * S::kRows, job.a.extent, int64_t{blockIdx.x} * S::kCols};
    tile.batch = tile.b_batch = tile.out_batch = blockIdx.z;
    tile.blocks = ceil_div(uint64_t(job.k), S::kBlockK);
    k = {0, int(uint32_t(job.k - 1) % S::kBlockK) + 1};
    return true;
  }
  if (job.offsets) griddepcontrol_wait();  // a grouped product's tiles depend on global memory
  if (!Scheduler(job, params.schedule).next(tile)) return false;
  if (tile.padding) tile.blocks = 0;
  const int64_t first = int64_t{tile.first_block} * S::kBlockK,
                last_block = first + int64_t{tile.blocks - 1} * S::kBlockK;
  k = job.groups_along_k ? KRange{tile.batch, S::kBlockK + tile.first_k}
                         : KRange{first, int(min(job.k - last_block, int64_t{S::kBlockK}))};
  return true;
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__global__ void __launch_bounds__(S::kThreads, S::kBlocksPerSm)
    gemm(const __grid_constant__ Params<typename Mainloop::Prepared> params) {
  extern __shared__ __align__(128) uint8_t shared[];
  Tile tile;
  KRange k;
  if (!find_tile<S>(params, tile, k)) return;
  Mainloop mainloop(params.job, tile, k, shared, params.prepared);
  wait_and_launch_dependents();
  mainloop.start();
  TileEpilogue<S> epilogue(params.job, tile, reinterpret_cast<typename TileEpilogue<S>::Shared&>(shared));
  mainloop.multiply();
  epilogue.run(params.finish, [&](auto& sums, int first_row) { mainloop.share(sums, first_row); });
}

template <template <typename> class MainloopOf, typename T, Family kFamily, typename Prepared = Nothing>
Status launch_gemm(const Launch& launch, const Job& job, const Plan& plan, const Prepared& prepared = {}) {
  return with_kernel<kFamily>(plan.kernel, [&](auto index) -> Status {
    using S = Shape<T, decltype(index)::value>;
    using Mainloop = MainloopOf<S>;
    constexpr int kSharedBytes = std::max<int>(Mainloop::kSharedBytes, sizeof(typename TileEpilogue<S>::Shared));
    static_assert(kSharedBytes <= 99 * 1024, "the most that every card from sm_80 on allows");
    const int64_t row_tiles = ceil_div(job.a.extent, S::kRows);
    Params<Prepared> params{
        !job.offsets && !job.b.up && plan.slices * plan.swizzle == 1 && std::max(row_tiles, job.batch) <= kMaxGridSide,
        finish_for(job), job, prepared, Schedule::of(job, plan, S::kRows, S::kCols, S::kBlockK)};
    prepare_for_loader<S>(params.job.a, job.k), prepare_for_loader<S>(params.job.b, job.k);
    const dim3 grid = params.grid_is_tiles ? dim3(params.schedule.col_tiles.value, row_tiles, job.batch)
                                           : dim3(params.schedule.units);
    return launch_kernel<gemm<Mainloop>>(launch, {grid, S::kThreads, kSharedBytes}, params);
  });
}

}  // namespace fusedops::portable
