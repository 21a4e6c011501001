// The Hopper kernel: persistent and warp-specialised. One warp loads operands, one loads bias and alpha, and the
// teams multiply and run the epilogue. What a stage holds and how it is multiplied is the Mainloop's business:
//
//   Shape, Operands (kernel parameters), Scales (a stage's side data), kStageBytes
//   Loader(operands, job, tile, multicast, rank)     its fill(StageFill) issues the copies for each block of K in turn,
//                                                    which bring kBytesPerFill, less kKeptBytes under skip_right
//   multiply(operands, job, consumer, blocks, sums)  consumes that many stages
#pragma once

#include "epilogue.cuh"
#include "relay.cuh"

namespace fusedops::hopper {

template <typename Mainloop>
struct Params {
  typename Mainloop::Operands operands;
  Output output;
  Job job;
  Schedule schedule;
  Relay relay;
  // Every tile of a thread block has the same right operand, and its blocks of K fit the stages: it is loaded once.
  bool right_stays;
};

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void init_barriers(Shared<Mainloop>& shared, int multicast) {
  const int lane = threadIdx.x;
  constexpr int kWarpsPerTile = 4 * S::kTeamsPerTile;
  if (lane < S::kStages) {
    init_barrier(shared_address(&shared.full[lane]), 1);
    init_barrier(shared_address(&shared.empty[lane]),
                 kWarpsPerTile * (Consumer<Mainloop>::kEveryLaneReleases ? 32 : multicast));
  }
  if (lane < S::kTilesInFlight) {
    init_barrier(shared_address(&shared.terms_full[lane]), 32);
    init_barrier(shared_address(&shared.terms_empty[lane]), kWarpsPerTile * 32);
  }
  if (lane < 2) init_barrier(shared_address(&shared.turn[lane]), 128);
  publish_barriers();
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void load_operands(const Params<Mainloop>& params, Shared<Mainloop>& shared) {
  using Loader = typename Mainloop::Loader;
  const Job& job = params.job;
  const int multicast = params.schedule.multicast;
  Scheduler scheduler(job, params.schedule);
  StageFill fill{0, 0, 0, /*prefetch_only=*/true};
  if (job.offsets) await_previous_kernel();  // a grouped product's tiles depend on global memory
  Tile tile{};
  bool more = scheduler.next(tile);
  fill.skip_left = !prefetches_left(job, tile), fill.skip_right = !prefetches_right(job, tile);
  if (more && !job.offsets && !(fill.skip_left && fill.skip_right)) {
    // Draw the first blocks into L2 while the previous kernel ends.
    Loader loader(params.operands, job, tile, multicast, scheduler.rank());
#pragma unroll 1
    for (int block = min(tile.blocks, params.operands.prefetch_blocks); block > 0; --block) loader.fill(fill);
  }
  fill.prefetch_only = fill.skip_left = false;
  Ring<S::kStages> ring;
  for (bool first = true; more; more = scheduler.next(tile), first = false) {
    fill.skip_right = params.right_stays && !first;
    Loader loader(params.operands, job, tile, multicast, scheduler.rank());
    if (first) await_previous_kernel();
#pragma unroll 1
    for (int block = tile.blocks; block > 0; --block, ring.advance()) {
      fill.stage = shared_address(shared.stages[ring.stage]);
      fill.scales = shared_address(&shared.scales[ring.stage]);
      fill.barrier = shared_address(&shared.full[ring.stage]);
      await(shared_address(&shared.empty[ring.stage]), ring.parity ^ 1);
      arrive_expecting(fill.barrier, Mainloop::kBytesPerFill - (fill.skip_right ? Loader::kKeptBytes : 0));
      loader.fill(fill);
    }
  }
  // Any earlier, and our loads would push what the next kernel prefetches out of L2.
  admit_next_kernel();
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
  ColumnTerms terms[kPerLane];
  int loaded_first = -1, loaded_batch = -1;
  for (uint32_t count = 0; scheduler.next(tile); ++count) {
    const int first = job.terms_along_rows ? tile.row : tile.col;
    const int last = (job.terms_along_rows ? job.left.extent : job.right.extent) - 1;
    if (first != loaded_first || tile.right_batch != loaded_batch) {
      TermBits<kPerLane> bits;
      bits.load(job.epilogue, tile.right_batch, [&](int i) { return min(first + i * 32 + lane, last); });
      bits.decode(job.epilogue, terms);
      loaded_first = first, loaded_batch = tile.right_batch;
    }
    const int slot = count % S::kTilesInFlight;
    await(shared_address(&shared.terms_empty[slot]), count / S::kTilesInFlight % 2 ^ 1);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) shared.terms[slot][i * 32 + lane] = terms[i];
    if (lane == 0) {
      const int cols = min(job.right.extent - tile.col, int64_t{params.schedule.tile_cols});
      shared.notes[slot] = {{tile.out_batch, int(tile.row), int(tile.col), int(tile.row_end - tile.row), cols},
                            tile.takes_over,
                            tile.hands_over,
                            tile.padding};
    }
    arrive(shared_address(&shared.terms_full[slot]));
  }
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void multiply_tiles(const Params<Mainloop>& params, Shared<Mainloop>& shared, int warp) {
  Scheduler scheduler(params.job, params.schedule);
  Consumer<Mainloop> consumer(shared, warp, params.schedule.multicast, scheduler.rank(), params.right_stays);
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
    }
    typename S::Sums sums;
    if constexpr (S::kTeams > 1 && S::kBlocks * S::kCols / 2 + 64 >= S::kTeamRegisters) {
      // The first product ignores the sums, but unless they are set their registers stay taken through the epilogue.
#pragma unroll
      for (int i = 0; i < S::kBlocks * S::kCols / 2; ++i) sums[i / (S::kCols / 2)][i % (S::kCols / 2)] = 0.0f;
#pragma unroll
      for (auto& block : sums) pin(block);
    }
    if constexpr (S::kPingPong) consumer.await_turn();
    Mainloop::multiply(params.operands, params.job, consumer, tile.blocks, sums);
    if (params.schedule.split > 1) epilogue.share_sums(sums);
    await(shared_address(&shared.terms_full[slot]), parity);
    const TileNote note = shared.notes[slot];
    if (S::kPingPong || !note.hands_over) {
      for (int back = 1; !S::kPingPong && back <= note.takes_over; ++back) {
        RelaySlot<S>(params.relay, blockIdx.x - back * params.schedule.multicast, warp).take_over(sums);
      }
      epilogue.run(sums, note.window, note.padding, shared.terms[slot]);
    } else {
      RelaySlot<S>(params.relay, blockIdx.x, warp).hand_over(sums);
    }
    arrive(shared_address(&shared.terms_empty[slot]));
  }
  epilogue.drain();
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__global__ void __launch_bounds__(S::kThreads, S::kResidents) gemm(const __grid_constant__ Params<Mainloop> params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  // The shuffles keep these in uniform registers; the address would be read from a special register at every use.
  auto& shared =
      *static_cast<Shared<Mainloop>*>(__cvta_shared_to_generic(__shfl_sync(kWholeWarp, shared_address(memory), 0)));
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (warp == 0) init_barriers(shared, params.schedule.multicast);
  __syncthreads();
  if (params.schedule.multicast > 1) meet_cluster();

  if (warp >= 4 * S::kTeams) {
    if constexpr (S::kTeams > 1) shrink_registers<S::kLoaderRegisters>();
    if (warp == 4 * S::kTeams) {
      if (elect_one()) load_operands(params, shared);
    } else if (warp == 4 * S::kTeams + 1) {
      load_terms(params, shared);
    }
    __syncwarp();
    if (params.schedule.split > 1) meet_cluster();  // the teams' barrier in share_sums
  } else {
    if constexpr (S::kTeams > 1) grow_registers<S::kTeamRegisters>();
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
  Schedule& schedule = params.schedule;
  const uint32_t cluster = plan.multicast * plan.split, wave = launch.card.multiprocessors * S::kResidents / cluster;
  uint32_t clusters = plan.split > 1 ? schedule.units : std::min(schedule.units, wave);
  // With as many clusters as fill whole rows of tiles, each stays in one column.
  const uint32_t in_whole_rows = clusters - clusters % schedule.col_tiles.value;
  params.right_stays = Mainloop::Loader::kKeptBytes > 0 && !plan.stream &&
                       plan.slices * plan.split * plan.swizzle == 1 && job.right.count == 1 && !job.offsets &&
                       schedule.blocks_per_part <= S::kStages && in_whole_rows &&
                       ceil_div(schedule.units, in_whole_rows) * 32 <= ceil_div(schedule.units, clusters) * 33;
  if (params.right_stays) clusters = in_whole_rows;
  if (plan.stream) {
    schedule.stream(wave);
    clusters = schedule.units ? wave : schedule.streamers;
    FUSEDOPS_TRY(prepare_relay<S>(launch, schedule.streamers * cluster, params.relay));
  }
  return launch_kernel<gemm<Mainloop>>(
      launch, {clusters * cluster, S::kThreads, sizeof(Shared<Mainloop>), int(cluster)}, params);
}

}  // namespace fusedops::hopper
