// The Hopper kernel: persistent and warp-specialised. One warp loads operands, one loads bias and alpha, and the
// consumers multiply and run the epilogue. What a stage holds and how it is multiplied is the Mainloop's business:
//
//   Shape, Operands (kernel parameters), Scales (a stage's side data)
//   kABytes, kBBytes                                 the parts of a stage; B may stay (see Staging)
//   prefetch_maps(operands, job)
//   Producer(operands, job, to_pair, rank)           one for each lane. After start(tile), its fill(StageFill) issues
//                                                    the copies for each block of K in turn
//   multiply(operands, job, consumer, tile, acc)     consumes the tile's stages
#pragma once

#include "cluster_join.cuh"
#include "copier.cuh"
#include "epilogue.cuh"
#include "fixup.cuh"

namespace fusedops::hopper {

template <typename Mainloop>
struct Params {
  typename Mainloop::Operands operands;
  Output output;
  Job job;
  Schedule schedule;
  Fixup fixup;
  Staging staging;
  int pieces;  // see ClusterJoin
};

// Barriers are set up one after another, however many lanes ask, so the first consumer's warps share them out.
template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void init_barriers(const Params<Mainloop>& params, Shared<Mainloop>& shared, int warp) {
  constexpr int kWarpsPerTile = 4 * S::kConsumersPerTile;
  const auto init = [](auto& barriers, int arrivals) {
#pragma unroll
    for (uint64_t& barrier : barriers) mbarrier_init(shared_address(&barrier), arrivals);
  };
  if (!elect_one()) return;
  if (warp == 0) {
    init(shared.full, 1 + (S::kHasCopiers && params.staging.a_by_copiers ? kCopierThreads : 0));
  } else if (warp == 1) {
    init(shared.empty, kWarpsPerTile * (Consumer<Mainloop>::kEveryLaneReleases ? 32 : params.schedule.multicast));
  } else if (warp == 2) {
    init(shared.vectors_full, 32), init(shared.vectors_empty, kWarpsPerTile * 32), init(shared.turn, 128);
  } else if (warp == 3) {
    Mainloop::prefetch_maps(params.operands, params.job);
    if (params.output.bulk) prefetch_tensormap(params.output.maps[0]);
  }
  fence_mbarrier_init();
}

// Every warp calls this once, after all that it can do without the barriers.
template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void wait_for_barrier_init(const Params<Mainloop>& params) {
  __syncwarp();
  barrier_sync();
  if (S::kConsumers > 1 && params.schedule.multicast > 1) cluster_sync_relaxed();
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void load_operands(const Params<Mainloop>& params, Shared<Mainloop>& shared) {
  const Job& job = params.job;
  const bool by_copiers = S::kHasCopiers && params.staging.a_by_copiers;
  Scheduler scheduler(job, params.schedule);
  typename Mainloop::Producer producer(params.operands, job, S::kConsumers > 1 && params.schedule.multicast > 1,
                                       scheduler.rank());
  StageFill fill{0, 0, 0, 0, /*prefetch_only=*/true};
  if (job.offsets) griddepcontrol_wait();  // a grouped product's tiles depend on global memory
  Tile tile{};
  bool more = scheduler.next(tile);
  fill.skip_a = by_copiers || !prefetches_a(job, tile), fill.skip_b = !prefetches_b(job, tile);
  if (more && !job.offsets && !(fill.skip_a && fill.skip_b)) {
    // Draw the first blocks into L2 while the previous kernel ends.
    producer.start(tile);
#pragma unroll 1
    for (int block = min(tile.blocks, params.operands.prefetch_blocks); block > 0; --block) producer.fill(fill);
  }
  wait_for_barrier_init(params);
  fill.prefetch_only = false, fill.skip_a = by_copiers;
  Ring<Mainloop> ring(shared, params.staging);
  for (bool first = true; more; more = scheduler.next(tile), first = false) {
    fill.skip_b = params.staging.b_stays && !first;
    producer.start(tile);
    if (first) griddepcontrol_wait();
#pragma unroll 1
    for (int block = 0; block < tile.blocks; ++block, ring.advance()) {
      fill.a = shared_address(ring.a());
      fill.b = shared_address(ring.b(block));
      fill.scales = shared_address(shared.scales + ring.b_stage(block));
      fill.barrier = ring.full();
      ring.wait_empty();
      producer.fill(fill);
      __syncwarp();  // a lane with nothing to copy must not fall a round of the ring behind
    }
  }
  // Any earlier, and our loads would push what the next kernel prefetches out of L2.
  griddepcontrol_launch_dependents();
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void load_vectors(const Params<Mainloop>& params, Shared<Mainloop>& shared) {
  constexpr int kPerLane = S::kVectorLength / 32;
  const Job& job = params.job;
  const int lane = threadIdx.x % 32;
  Scheduler scheduler(job, params.schedule);
  BiasAlpha vectors[kPerLane];
  int loaded_first = -1, loaded_batch = -1;
  if (job.offsets) griddepcontrol_wait();
  Tile tile;
  for (uint32_t count = 0; scheduler.next(tile); ++count) {
    const int first = job.vectors_along_rows ? tile.row : tile.col;
    const int last = (job.vectors_along_rows ? job.a.extent : job.b.extent) - 1;
    if (count == 0) {
      // They would otherwise queue in memory behind the operands.
      if ((job.vectors_along_rows ? tile.col : tile.row) == 0 && tile.first_block == 0) {
        prefetch_vectors(job.epilogue, tile.b_batch, min(first + lane * kPerLane, last));
      }
      griddepcontrol_wait();
    }
    if (first != loaded_first || tile.b_batch != loaded_batch) {
      VectorBits<kPerLane> bits;
      bits.load(job.epilogue, tile.b_batch, [&](int i) { return min(first + i * 32 + lane, last); });
      bits.decode(job.epilogue, vectors);
      loaded_first = first, loaded_batch = tile.b_batch;
    }
    const int slot = count % S::kTilesInFlight;
    mbarrier_wait(shared_address(&shared.vectors_empty[slot]), count / S::kTilesInFlight % 2 ^ 1);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) shared.vectors[slot][i * 32 + lane] = vectors[i];
    if (lane == 0) {
      const int cols = min(job.b.extent - tile.col, int64_t{params.schedule.tile_cols});
      Window window{tile.out_batch, int(tile.row), int(tile.col), int(tile.row_end - tile.row), cols};
      if (groups_along_rows(job)) window.batch = tile.row_end, window.row = job.a.extent - window.rows;
      shared.notes[slot] = {window, tile.fixup_peers, tile.stores_partial, tile.padding};
    }
    mbarrier_arrive(shared_address(&shared.vectors_full[slot]));
  }
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void multiply_tiles(const Params<Mainloop>& params, Shared<Mainloop>& shared, int warp) {
  Scheduler scheduler(params.job, params.schedule);
  Consumer<Mainloop> consumer(shared, params.staging, warp, params.schedule.multicast, scheduler.rank());
  WarpEpilogue<Mainloop> epilogue(params.job, params.output, consumer);
  const int slot = S::kPingPong ? consumer.warpgroup() : 0;
  Tile tile;
  griddepcontrol_wait();
  for (uint32_t count = 0; scheduler.next(tile); ++count) {
    if (S::kPingPong && count % 2 != slot) {
      consumer.skip(tile.blocks);
      continue;
    }
    typename S::Accumulators acc;
    if constexpr (S::kConsumers > 1 && S::kBlocks * S::kCols / 2 + 64 >= S::kConsumerRegisters) {
      // The first product ignores the accumulators, but unless they are set their registers stay taken through the
      // epilogue.
#pragma unroll
      for (int i = 0; i < S::kBlocks * S::kCols / 2; ++i) acc[i / (S::kCols / 2)][i % (S::kCols / 2)] = 0.0f;
#pragma unroll
      for (auto& block : acc) pin(block);
    }
    if constexpr (S::kPingPong) consumer.wait_turn();
    Mainloop::multiply(params.operands, params.job, consumer, tile, acc);
    mbarrier_wait(shared_address(&shared.vectors_full[slot]), count / S::kTilesInFlight % 2);
    const TileNote note = shared.notes[slot];
    Window own = note.window.moved(consumer.warp_row(), 0);
    const BiasAlpha* vectors = shared.vectors[slot];
    if constexpr (!S::kPingPong) {
      if (params.schedule.split > 1) {
        const ClusterJoin<Mainloop> join(consumer, params.schedule.cluster, params.pieces, scheduler.rank());
        join.share(acc[0]);
        own = own.moved(0, join.first_col());
        own.cols = min(own.cols, join.cols());
        if (own.rows <= 0 || own.cols <= 0) break;
        if (!params.job.vectors_along_rows) vectors += join.first_col();
        join.gather(acc[0]);
      } else if (note.stores_partial) {
        FixupSlot<S>(params.fixup, blockIdx.x, warp).store_partial(acc);
        own.rows = 0;
      }
      for (int back = 1; back <= note.fixup_peers; ++back) {
        FixupSlot<S>(params.fixup, blockIdx.x - back * params.schedule.multicast, warp).add_partial(acc);
      }
    }
    if (own.rows > 0) epilogue.run(acc, own, note.padding, vectors);
    mbarrier_arrive(shared_address(&shared.vectors_empty[slot]));
  }
  epilogue.drain();
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__global__ void __launch_bounds__(S::kThreads, S::kBlocksPerSm) gemm(const __grid_constant__ Params<Mainloop> params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  // The shuffles keep these in uniform registers; the address would be read from a special register at every use.
  auto& shared =
      *static_cast<Shared<Mainloop>*>(__cvta_shared_to_generic(__shfl_sync(kWholeWarp, shared_address(memory), 0)));
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), helper = warp - 4 * S::kConsumers;
  // A launch prefetches the start of a kernel's code. This order of the branches, and the vote, make the assembler put
  // the producer there.
  if (helper < 0) {
    init_barriers(params, shared, warp);
    wait_for_barrier_init(params);
    if constexpr (S::kConsumers > 1) setmaxnreg_inc<S::kConsumerRegisters>();
    multiply_tiles(params, shared, warp);
  } else {
    if constexpr (S::kConsumers > 1) setmaxnreg_dec<S::kProducerRegisters>();
    if (__any_sync(kWholeWarp, helper > 0)) {
      wait_for_barrier_init(params);
      if (helper == 1) {
        load_vectors(params, shared);
      } else if constexpr (S::kHasCopiers) {
        const Ring<Mainloop> ring(shared, params.staging);
        if (params.staging.a_by_copiers) copy_a(params.job, params.schedule, params.operands.a, ring, helper - 2);
      }
    } else {
      load_operands(params, shared);
    }
    __syncwarp();
    if (params.schedule.split > 1) cluster_sync_relaxed();  // the consumers' barrier in ClusterJoin
  }
  // A block's shared memory must outlive the others' reads of it and their arrivals at its barriers.
  if (params.schedule.cluster.value > 1) cluster_sync_relaxed();
}

// Launches with `params.operands` filled in. A plan with split > 1 has one tile for each cluster.
template <typename Mainloop, typename S = typename Mainloop::Shape>
Status launch_gemm(const Launch& launch, const Job& job, const Plan& plan, int block_k, Params<Mainloop>& params) {
  static_assert(sizeof(Shared<Mainloop>) + 1024 <= 228 * 1024 / S::kBlocksPerSm);
  params.job = job;
  params.schedule = Schedule::of(job, plan, S::kRows, S::kCols, block_k);
  if (groups_along_rows(job)) store_by_group_ends(params.job);
  FUSEDOPS_TRY(encode_output<S>(params.output, params.job, plan));
  Schedule& schedule = params.schedule;
  const uint32_t cluster = plan.multicast * plan.split, wave = launch.card.multiprocessors * S::kBlocksPerSm / cluster;
  uint32_t clusters = plan.split > 1 ? schedule.units : std::min(schedule.units, wave);
  // With as many clusters as fill whole rows of tiles, each stays in one column.
  const uint32_t in_whole_rows = clusters - clusters % schedule.col_tiles.value;
  Staging& staging = params.staging;
  staging.b_stays = b_may_stay(S::kSpec, plan, schedule.blocks_per_part, job.b.count == 1 && !job.offsets) &&
                    plan.swizzle == 1 && in_whole_rows &&
                    ceil_div(schedule.units, in_whole_rows) * 32 <= ceil_div(schedule.units, clusters) * 33;
  if (staging.b_stays) clusters = in_whole_rows;
  staging.stages =
      Divisor::of(staging.b_stays ? Shared<Mainloop>::stages_beside(schedule.blocks_per_part) : S::kStages);
  staging.a_by_copiers = !is_aligned(job.a.layout);
  if constexpr (!S::kPingPong) params.pieces = ClusterJoin<Mainloop>::pieces_for(job, plan.split);
  if (plan.stream) {
    schedule.stream(wave);
    clusters = schedule.units ? wave : schedule.streamers;
    FUSEDOPS_TRY(prepare_fixup<S>(launch, schedule.streamers * cluster, params.fixup));
  }
  return launch_kernel<gemm<Mainloop>>(
      launch, {clusters * cluster, S::kThreads, sizeof(Shared<Mainloop>), int(cluster)}, params);
}

}  // namespace fusedops::hopper
