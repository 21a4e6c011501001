// The Hopper kernel: persistent and warp-specialised. One warp loads operands, one loads bias and alpha, and the
// teams multiply and run the epilogue. What a stage holds and how it is multiplied is the Mainloop's business:
//
//   Shape, Operands (kernel parameters), Scales (a stage's side data), kStageBytes, kBytesPerFill, kPrefetchBlocks
//   fill(operands, job, tile, block, StageFill)      issue the copies for one block of K
//   multiply(operands, job, consumer, blocks, sums)  consume that many stages
#pragma once

#include "epilogue.cuh"

namespace fusedops::hopper {

template <typename Mainloop>
struct Params {
  typename Mainloop::Operands operands;
  Output output;
  Job job;
  Schedule schedule;
};

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void init_barriers(Shared<Mainloop>& shared, int multicast) {
  const int lane = threadIdx.x;
  constexpr int kWarpsPerTile = 4 * S::kTeamsPerTile;
  if (lane < S::kStages) {
    init_barrier(shared_address(&shared.full[lane]), 1);
    init_barrier(shared_address(&shared.empty[lane]), kWarpsPerTile * multicast);
  }
  if (lane < S::kTilesInFlight) {
    init_barrier(shared_address(&shared.terms_full[lane]), 32);
    init_barrier(shared_address(&shared.terms_empty[lane]), kWarpsPerTile * 32);
    init_barrier(shared_address(&shared.turn[lane]), 4);
  }
  publish_barriers();
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void load_operands(const Params<Mainloop>& params, Shared<Mainloop>& shared) {
  Scheduler scheduler(params.job, params.schedule);
  StageFill fill{0, 0, 0, params.schedule.multicast, scheduler.rank(), true};
  Tile tile;
  // Draw the first blocks into L2 while the previous kernel ends. A grouped product's tiles are not known yet.
  if (!params.job.offsets && Scheduler(scheduler).next(tile)) {
    for (int block = 0; block < min(tile.blocks, params.operands.prefetch_blocks); ++block) {
      Mainloop::fill(params.operands, params.job, tile, tile.first_block + block, fill);
    }
  }
  await_previous_kernel();
  fill.prefetch_only = false;
  Ring<S::kStages> ring;
  while (scheduler.next(tile)) {
    for (int block = 0; block < tile.blocks; ++block, ring.advance()) {
      fill.stage = shared_address(shared.stages[ring.stage]);
      fill.scales = shared_address(&shared.scales[ring.stage]);
      fill.barrier = shared_address(&shared.full[ring.stage]);
      await(shared_address(&shared.empty[ring.stage]), ring.parity ^ 1);
      arrive_expecting(fill.barrier, Mainloop::kBytesPerFill);
      Mainloop::fill(params.operands, params.job, tile, tile.first_block + block, fill);
    }
  }
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void load_terms(const Params<Mainloop>& params, Shared<Mainloop>& shared) {
  constexpr int kPerLane = std::extent_v<decltype(shared.terms), 1> / 32;
  const Job& job = params.job;
  const int lane = threadIdx.x % 32;
  if (lane == 0 && params.output.bulk) prefetch_map(params.output.maps[0]);
  Scheduler scheduler(job, params.schedule);
  await_previous_kernel();
  Tile tile;
  for (uint32_t count = 0; scheduler.next(tile); ++count) {
    const int first = job.terms_along_rows ? tile.row : tile.col;
    const int last = (job.terms_along_rows ? job.left.extent : job.right.extent) - 1;
    ColumnTerms terms[kPerLane];
    load_many_terms(terms, job.epilogue, tile.right_batch, [&](int i) { return min(first + i * 32 + lane, last); });
    const int slot = count % S::kTilesInFlight;
    await(shared_address(&shared.terms_empty[slot]), count / S::kTilesInFlight % 2 ^ 1);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) shared.terms[slot][i * 32 + lane] = terms[i];
    arrive(shared_address(&shared.terms_full[slot]));
  }
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void multiply_tiles(const Params<Mainloop>& params, Shared<Mainloop>& shared, int warp) {
  Scheduler scheduler(params.job, params.schedule);
  Consumer<Mainloop> consumer(shared, warp, params.schedule.multicast, scheduler.rank());
  WarpEpilogue<Mainloop> epilogue(params.job, params.output, consumer, params.schedule.split, scheduler.rank());
  const int slot = S::kPingPong ? consumer.team() : 0;
  await_previous_kernel();
  Tile tile;
  for (uint32_t count = 0; scheduler.next(tile); ++count) {
    const uint32_t parity = count / S::kTilesInFlight % 2;
    if constexpr (S::kPingPong) {
      if (count % 2 != slot) {
        consumer.skip(tile.blocks);
        continue;
      }
      await(shared_address(&shared.turn[slot]), parity ^ slot ^ 1);
    }
    typename S::Sums sums;
    Mainloop::multiply(params.operands, params.job, consumer, tile.blocks, sums);
    if (params.schedule.split > 1) epilogue.share_sums(sums);
    await(shared_address(&shared.terms_full[slot]), parity);
    epilogue.run(sums, tile, shared.terms[slot]);
    arrive(shared_address(&shared.terms_empty[slot]));
  }
  epilogue.drain();
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__global__ void __launch_bounds__(S::kThreads, S::kResidents) gemm(const __grid_constant__ Params<Mainloop> params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<Mainloop>*>(memory);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (warp == 0) init_barriers(shared, params.schedule.multicast);
  __syncthreads();
  if (params.schedule.multicast > 1) meet_cluster();

  if (warp >= 4 * S::kTeams) {
    if constexpr (S::kTeams > 1) shrink_registers<S::kTeams == 2 ? 40 : 32>();
    if (warp == 4 * S::kTeams) {
      if (elect_one()) load_operands(params, shared);
    } else if (warp == 4 * S::kTeams + 1) {
      load_terms(params, shared);
    }
    __syncwarp();
    if (params.schedule.split > 1) meet_cluster();  // the teams' barrier in share_sums
  } else {
    if constexpr (S::kTeams > 1) grow_registers<S::kTeams == 2 ? 232 : 160>();
    multiply_tiles(params, shared, warp);
  }
  // A block's shared memory must outlive the others' reads of it and their arrivals at its barriers.
  if (params.schedule.cluster.value > 1) meet_cluster();
}

// Launches with `params.operands` filled in. A plan with split > 1 has one tile for each cluster.
template <typename Mainloop, typename S = typename Mainloop::Shape>
Status launch_gemm(const Launch& launch, const Job& job, const Plan& plan, int block_depth, Params<Mainloop>& params) {
  static_assert(sizeof(Shared<Mainloop>) + 1024 <= 228 * 1024 / S::kResidents);
  params.job = job;
  params.schedule = Schedule::of(job, plan, S::kRows, S::kCols, block_depth);
  FUSEDOPS_TRY(encode_output<S>(params.output, job, plan));
  const int cluster = plan.multicast * plan.split;
  uint32_t clusters = params.schedule.units;
  if (plan.split == 1) clusters = std::min<uint32_t>(clusters, launch.card.multiprocessors * S::kResidents / cluster);
  return launch_kernel<gemm<Mainloop>>(launch, {clusters * cluster, S::kThreads, sizeof(Shared<Mainloop>), cluster},
                                       params);
}

}  // namespace fusedops::hopper
