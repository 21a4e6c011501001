// The Hopper kernel: persistent and warp-specialised. One warp loads operands, one loads bias and alpha, and the
// teams multiply and run the epilogue. What a stage holds and how it is multiplied is the Mainloop's business:
//
//   Shape, Operands (kernel parameters), Scales (a stage's side data)
//   kLeftBytes, kRightBytes                          the parts of a stage; the right one may stay (see Staging)
//   prefetch_maps(operands, job)
//   Loader(operands, job, to_pair, rank)             one for each lane. After start(tile), its fill(StageFill) issues
//                                                    the copies for each block of K in turn
//   multiply(operands, job, consumer, blocks, sums)  consumes that many stages
#pragma once

#include "cluster_join.cuh"
#include "copier.cuh"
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
  Staging staging;
  int pieces;  // see ClusterJoin
};

// Barriers are set up one after another, however many lanes ask, so the first team's warps share them out.
template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void init_barriers(const Params<Mainloop>& params, Shared<Mainloop>& shared, int warp) {
  constexpr int kWarpsPerTile = 4 * S::kTeamsPerTile;
  const auto init = [](auto& barriers, int arrivals) {
#pragma unroll
    for (uint64_t& barrier : barriers) init_barrier(shared_address(&barrier), arrivals);
  };
  if (!elect_one()) return;
  if (warp == 0) {
    init(shared.full, 1 + (S::kHasCopiers && params.staging.left_by_copiers ? kCopierThreads : 0));
  } else if (warp == 1) {
    init(shared.empty, kWarpsPerTile * (Consumer<Mainloop>::kEveryLaneReleases ? 32 : params.schedule.multicast));
  } else if (warp == 2) {
    init(shared.terms_full, 32), init(shared.terms_empty, kWarpsPerTile * 32), init(shared.turn, 128);
  } else if (warp == 3) {
    Mainloop::prefetch_maps(params.operands, params.job);
    if (params.output.bulk) prefetch_map(params.output.maps[0]);
  }
  publish_barriers();
}

// Every warp calls this once, after all that it can do without the barriers.
template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void await_barriers(const Params<Mainloop>& params) {
  __syncwarp();
  meet_block();
  if (S::kTeams > 1 && params.schedule.multicast > 1) meet_cluster();
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void load_operands(const Params<Mainloop>& params, Shared<Mainloop>& shared) {
  const Job& job = params.job;
  const bool by_copiers = S::kHasCopiers && params.staging.left_by_copiers;
  Scheduler scheduler(job, params.schedule);
  typename Mainloop::Loader loader(params.operands, job, S::kTeams > 1 && params.schedule.multicast > 1,
                                   scheduler.rank());
  StageFill fill{0, 0, 0, 0, /*prefetch_only=*/true};
  if (job.offsets) await_previous_kernel();  // a grouped product's tiles depend on global memory
  Tile tile{};
  bool more = scheduler.next(tile);
  fill.skip_left = by_copiers || !prefetches_left(job, tile), fill.skip_right = !prefetches_right(job, tile);
  if (more && !job.offsets && !(fill.skip_left && fill.skip_right)) {
    // Draw the first blocks into L2 while the previous kernel ends.
    loader.start(tile);
#pragma unroll 1
    for (int block = min(tile.blocks, params.operands.prefetch_blocks); block > 0; --block) loader.fill(fill);
  }
  await_barriers(params);
  fill.prefetch_only = false, fill.skip_left = by_copiers;
  Ring<Mainloop> ring(shared, params.staging);
  for (bool first = true; more; more = scheduler.next(tile), first = false) {
    fill.skip_right = params.staging.right_stays && !first;
    loader.start(tile);
    if (first) await_previous_kernel();
#pragma unroll 1
    for (int block = 0; block < tile.blocks; ++block, ring.advance()) {
      fill.left = shared_address(ring.left());
      fill.right = shared_address(ring.right(block));
      fill.scales = shared_address(shared.scales + ring.right_stage(block));
      fill.barrier = ring.full();
      ring.await_room();
      loader.fill(fill);
      __syncwarp();  // a lane with nothing to copy must not fall a round of the ring behind
    }
  }
  // Any earlier, and our loads would push what the next kernel prefetches out of L2.
  admit_next_kernel();
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void load_terms(const Params<Mainloop>& params, Shared<Mainloop>& shared) {
  constexpr int kPerLane = S::kTerms / 32;
  const Job& job = params.job;
  const int lane = threadIdx.x % 32;
  Scheduler scheduler(job, params.schedule);
  ColumnTerms terms[kPerLane];
  int loaded_first = -1, loaded_batch = -1;
  if (job.offsets) await_previous_kernel();
  Tile tile;
  for (uint32_t count = 0; scheduler.next(tile); ++count) {
    const int first = job.terms_along_rows ? tile.row : tile.col;
    const int last = (job.terms_along_rows ? job.left.extent : job.right.extent) - 1;
    if (count == 0) {
      // They would otherwise queue in memory behind the operands.
      if ((job.terms_along_rows ? tile.col : tile.row) == 0 && tile.first_block == 0) {
        prefetch_terms(job.epilogue, tile.right_batch, min(first + lane * kPerLane, last));
      }
      await_previous_kernel();
    }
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
      Window window{tile.out_batch, int(tile.row), int(tile.col), int(tile.row_end - tile.row), cols};
      if (groups_along_rows(job)) window.batch = tile.row_end, window.row = job.left.extent - window.rows;
      shared.notes[slot] = {window, tile.takes_over, tile.hands_over, tile.padding};
    }
    arrive(shared_address(&shared.terms_full[slot]));
  }
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void multiply_tiles(const Params<Mainloop>& params, Shared<Mainloop>& shared, int warp) {
  Scheduler scheduler(params.job, params.schedule);
  Consumer<Mainloop> consumer(shared, params.staging, warp, params.schedule.multicast, scheduler.rank());
  WarpEpilogue<Mainloop> epilogue(params.job, params.output, consumer);
  const int slot = S::kPingPong ? consumer.team() : 0;
  Tile tile;
  await_previous_kernel();
  for (uint32_t count = 0; scheduler.next(tile); ++count) {
    if (S::kPingPong && count % 2 != slot) {
      consumer.skip(tile.blocks);
      continue;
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
    await(shared_address(&shared.terms_full[slot]), count / S::kTilesInFlight % 2);
    const TileNote note = shared.notes[slot];
    Window own = note.window.moved(consumer.warp_row(), 0);
    const ColumnTerms* terms = shared.terms[slot];
    if constexpr (!S::kPingPong) {
      if (params.schedule.split > 1) {
        const ClusterJoin<Mainloop> join(consumer, params.schedule.cluster, params.pieces, scheduler.rank());
        join.share(sums[0]);
        own = own.moved(0, join.first_col());
        own.cols = min(own.cols, join.cols());
        if (own.rows <= 0 || own.cols <= 0) break;
        if (!params.job.terms_along_rows) terms += join.first_col();
        join.gather(sums[0]);
      } else if (note.hands_over) {
        RelaySlot<S>(params.relay, blockIdx.x, warp).hand_over(sums);
        own.rows = 0;
      }
      for (int back = 1; back <= note.takes_over; ++back) {
        RelaySlot<S>(params.relay, blockIdx.x - back * params.schedule.multicast, warp).take_over(sums);
      }
    }
    if (own.rows > 0) epilogue.run(sums, own, note.padding, terms);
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
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), helper = warp - 4 * S::kTeams;
  // A launch prefetches the start of a kernel's code. This order of the branches, and the vote, make the assembler put
  // the loader there.
  if (helper < 0) {
    init_barriers(params, shared, warp);
    await_barriers(params);
    if constexpr (S::kTeams > 1) grow_registers<S::kTeamRegisters>();
    multiply_tiles(params, shared, warp);
  } else {
    if constexpr (S::kTeams > 1) shrink_registers<S::kLoaderRegisters>();
    if (__any_sync(kWholeWarp, helper > 0)) {
      await_barriers(params);
      if (helper == 1) {
        load_terms(params, shared);
      } else if constexpr (S::kHasCopiers) {
        const Ring<Mainloop> ring(shared, params.staging);
        if (params.staging.left_by_copiers)
          copy_left(params.job, params.schedule, params.operands.left, ring, helper - 2);
      }
    } else {
      load_operands(params, shared);
    }
    __syncwarp();
    if (params.schedule.split > 1) meet_cluster();  // the teams' barrier in ClusterJoin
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
  if (groups_along_rows(job)) store_by_group_ends(params.job);
  FUSEDOPS_TRY(encode_output<S>(params.output, params.job, plan));
  Schedule& schedule = params.schedule;
  const uint32_t cluster = plan.multicast * plan.split, wave = launch.card.multiprocessors * S::kResidents / cluster;
  uint32_t clusters = plan.split > 1 ? schedule.units : std::min(schedule.units, wave);
  // With as many clusters as fill whole rows of tiles, each stays in one column.
  const uint32_t in_whole_rows = clusters - clusters % schedule.col_tiles.value;
  Staging& staging = params.staging;
  staging.right_stays =
      right_may_stay(S::kSpec, plan, schedule.blocks_per_part, job.right.count == 1 && !job.offsets) &&
      plan.swizzle == 1 && in_whole_rows &&
      ceil_div(schedule.units, in_whole_rows) * 32 <= ceil_div(schedule.units, clusters) * 33;
  if (staging.right_stays) clusters = in_whole_rows;
  staging.stages =
      Divisor::of(staging.right_stays ? Shared<Mainloop>::stages_beside(schedule.blocks_per_part) : S::kStages);
  staging.left_by_copiers = !is_aligned(job.left.layout);
  if constexpr (!S::kPingPong) params.pieces = ClusterJoin<Mainloop>::pieces_for(job, plan.split);
  if (plan.stream) {
    schedule.stream(wave);
    clusters = schedule.units ? wave : schedule.streamers;
    FUSEDOPS_TRY(prepare_relay<S>(launch, schedule.streamers * cluster, params.relay));
  }
  return launch_kernel<gemm<Mainloop>>(
      launch, {clusters * cluster, S::kThreads, sizeof(Shared<Mainloop>), int(cluster)}, params);
}

}  // namespace fusedops::hopper
