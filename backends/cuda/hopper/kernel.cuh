// The Hopper kernel: persistent and warp-specialised. A producer warp loads operands, another warp bias and alpha, and
// consumer warpgroups run the mainloop and the epilogue.
// What a stage holds and how it is multiplied is the Mainloop's business:
//
//   MainloopDefaults                                 its base
//   Shape, Scales (a stage's side data)
//   Operands                                         kernel parameters, with prefetch_blocks (see prefetch_first_tile)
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

// A warp waits over 100 cycles for each 64 bytes of these that it is the first to read, one after another.
template <typename Mainloop>
struct Params {
  Staging staging;
  Schedule schedule;
  int pieces;  // see ClusterJoin
  Fixup fixup;
  Job job;
  Output output;
  typename Mainloop::Operands operands;
};

// Barriers are set up one after another, however many lanes ask, so the first consumer's warps share them out.
// A chain of tests of `warp` would become a jump table, which is slow to fetch.
template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void init_barriers(const Params<Mainloop>& params, Shared<Mainloop>& shared, int warp) {
  constexpr int kWarpsPerTile = 4 * S::kConsumersPerTile;
  const auto init = [](auto& barriers, int arrivals) {
#pragma unroll
    for (int i = 0; i < std::size(barriers); ++i) mbarrier_init(shared_address(barriers + i), arrivals);
  };
  if (warp >= 4 || !elect_one()) return;
  if (warp < 2) {
    const int fillers = 1 + (S::kHasCopiers && params.staging.a_by_copiers ? kCopierThreads : 0);
    const int readers = kWarpsPerTile * (Mainloop::kEveryLaneReleases ? 32
                                         : S::kConsumers > 1          ? params.schedule.multicast
                                                                      : 1);
    init(warp ? shared.empty : shared.full, warp ? readers : fillers);
  } else if (warp % 2) {
    Mainloop::prefetch_maps(params.operands, params.job);
  } else {
    init(shared.vectors_full, 32), init(shared.vectors_empty, kWarpsPerTile * 32), init(shared.turn, 128);
    mbarrier_init(shared_address(&shared.started), 1);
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

// Calls body(tile, count) for the block's tiles. The first is worked out while others set the barriers up.
template <typename Mainloop, typename Body>
__device__ __forceinline__ void start_up_and_walk(const Params<Mainloop>& params, Scheduler& scheduler, Body body) {
  if (rarely(!params.schedule.usual_units)) griddepcontrol_wait();
  Tile tile;
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    const bool more = scheduler.next(tile);
    if (count == 0) wait_for_barrier_init(params);
    if (!more) return;
    body(tile, count);
  }
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ auto producer_for(const Params<Mainloop>& params, const Scheduler& scheduler) {
  return typename Mainloop::Producer(params.operands, params.job, S::kConsumers > 1 && params.schedule.multicast > 1,
                                     scheduler.rank());
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void load_operands(const Params<Mainloop>& params, Shared<Mainloop>& shared) {
  Scheduler scheduler(params.job, params.schedule);
  auto producer = producer_for(params, scheduler);
  Ring<Mainloop> ring(shared, params.staging);
  start_up_and_walk(params, scheduler, [&](const Tile& tile, uint32_t count) {
    StageFill fill{};
    fill.skip_a = S::kHasCopiers && params.staging.a_by_copiers;
    fill.skip_b = params.staging.b_stays & count > 0;
    producer.start(tile);
    if (count == 0) {
      if constexpr (Mainloop::kLoadsEarly) producer.load_early(shared_address(ring.a()), ring.full());
      griddepcontrol_wait();
      if (threadIdx.x % 32 == 0) mbarrier_arrive(shared_address(&shared.started));
    }
    const auto fill_stages = [&](auto& from, int blocks) {
      __builtin_assume(blocks > 0);
#pragma unroll 1
      for (int block = 0; block < blocks; ++block, ring.advance()) {
        fill.a = shared_address(ring.a());
        fill.b = shared_address(ring.b(block));
        fill.scales = shared_address(shared.scales + ring.b_stage(block));
        fill.barrier = ring.full();
        ring.wait_empty();
        from.fill(fill);
        __syncwarp();  // a lane with nothing to copy must not fall a round of the ring behind
      }
    };
    fill_stages(producer, tile.blocks);
    if constexpr (Mainloop::kMayRepeat)
      Mainloop::repeat_if_asked(params.operands, params.job, shared, tile, count, fill_stages);
  });
  // Any earlier, and our loads would push what the next kernel prefetches out of L2.
  griddepcontrol_launch_dependents();
}

// While the previous kernel is still running, draws the first tile's first blocks, bias and alpha into L2.
template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void prefetch_first_tile(const Params<Mainloop>& params, Shared<Mainloop>& shared) {
  const Job& job = params.job;
  const Scheduler scheduler(job, params.schedule);
  Tile tile;
  if (!scheduler.peek(tile)) return;
  StageFill fill{0, 0, 0, 0, /*prefetch_only=*/true};
  fill.skip_a = (S::kHasCopiers && params.staging.a_by_copiers) || !prefetches_a(job, tile);
  fill.skip_b = !prefetches_b(job, tile);
  if ((fill.skip_a && fill.skip_b) || __any_sync(kWholeWarp, mbarrier_test_wait(shared_address(&shared.started), 0)))
    return;
  auto producer = producer_for(params, scheduler);
  producer.start(tile);
#pragma unroll 1
  for (int block = min(tile.blocks, params.operands.prefetch_blocks); block > 0; --block) producer.fill(fill);
  if ((job.vectors_along_rows ? tile.col : tile.row) == 0 && tile.first_block == 0) {
    const int first = (job.vectors_along_rows ? tile.row : tile.col) + threadIdx.x % 32 * (S::kVectorLength / 32);
    prefetch_vectors(job.epilogue, tile.b_batch, min(first, last_vector_index(job)));
  }
  __syncwarp();
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void load_vectors(const Params<Mainloop>& params, Shared<Mainloop>& shared) {
  constexpr int kPerLane = S::kVectorLength / 32;
  const Job& job = params.job;
  const int lane = threadIdx.x % 32;
  Scheduler scheduler(job, params.schedule);
  VectorBits<kPerLane> bits;
  int loaded_first = -1, loaded_batch = -1;
  start_up_and_walk(params, scheduler, [&](const Tile& tile, uint32_t count) {
    const int first = job.vectors_along_rows ? tile.row : tile.col, last = last_vector_index(job);
    if (count == 0) griddepcontrol_wait();
    if (first != loaded_first || tile.b_batch != loaded_batch) {
      bits.load(job.epilogue, tile.b_batch, [&](int i) { return min(first + i * 32 + lane, last); });
      loaded_first = first, loaded_batch = tile.b_batch;
    }
    const int slot = count % S::kTilesInFlight;
    mbarrier_wait(shared_address(&shared.vectors_empty[slot]), count / S::kTilesInFlight % 2 ^ 1);
    if (lane == 0) {
      if (count == 0 && params.output.bulk) prefetch_tensormap(params.output.maps[kResult]);
      const int cols = min(int(tile.col_end - tile.col), int(params.schedule.tile_cols));
      Window window{tile.out_batch, int(tile.row), int(tile.col), int(tile.row_end - tile.row), cols};
      if (groups_along_rows(job)) window.batch = tile.row_end, window.row = job.a.extent - window.rows;
      shared.notes[slot] = {window, tile.fixup_peers, tile.stores_partial, tile.padding};
    }
    BiasAlpha vectors[kPerLane];
    bits.decode(job.epilogue, vectors);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) shared.vectors[slot][i * 32 + lane] = vectors[i];
    mbarrier_arrive(shared_address(&shared.vectors_full[slot]));
  });
}

// Adds the parts of the tile's K that other blocks have multiplied, and narrows `own` to what this warp is to finish.
template <typename Mainloop, typename S = typename Mainloop::Shape>
__device__ __forceinline__ void join_parts(const Params<Mainloop>& params, const Consumer<Mainloop>& consumer, int rank,
                                           const TileNote& note, typename S::Accumulators& acc, Window& own,
                                           const BiasAlpha*& vectors) {
  if (params.schedule.split > 1) {
    const ClusterJoin<Mainloop> join(consumer, params.schedule.cluster, params.pieces, rank);
    own = own.moved(0, join.first_col());
    own.cols = min(own.cols, join.cols());
    if (own.cols <= 0) own.rows = 0;
    if (!params.job.vectors_along_rows) vectors += join.first_col();
    join.run(acc[0], own.rows > 0);
  } else if (note.stores_partial) {
    FixupSlot<S>(params.fixup, blockIdx.x, consumer.warp).store_partial(acc);
    own.rows = 0;
  }
  for (int back = 1; back <= note.fixup_peers; ++back) {
    FixupSlot<S>(params.fixup, blockIdx.x - back * params.schedule.multicast, consumer.warp).add_partial(acc);
  }
}

// The first product ignores the accumulators, but unless they are set their registers stay taken through the epilogue.
// The assembler of CUDA 12 also runs the products one at a time if they start from unset registers.
template <typename S>
__device__ __forceinline__ void declare_dead(typename S::Accumulators& acc) {
  constexpr bool kIsShortOfRegisters = S::kConsumers > 1 && S::kBlocks * S::kCols / 2 + 64 >= S::kConsumerRegisters;
  if constexpr (kIsShortOfRegisters || __CUDACC_VER_MAJOR__ < 13) {
#pragma unroll
    for (auto& block : acc) {
#pragma unroll
      for (float& value : block) value = 0.0f;
      pin(block);
    }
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
  uint32_t count = 0;
  for (; scheduler.next(tile); ++count) {
    if (S::kPingPong && count % 2 != slot) {
      consumer.skip(tile.blocks);
      continue;
    }
    typename S::Accumulators acc;
    declare_dead<S>(acc);
    if constexpr (S::kPingPong) consumer.wait_turn();
    Mainloop::multiply(params.operands, params.job, consumer, tile, acc);
    mbarrier_wait(shared_address(&shared.vectors_full[slot]), count / S::kTilesInFlight % 2);
    const TileNote note = shared.notes[slot];
    Window own = note.window.moved(consumer.warp_row(), 0);
    const BiasAlpha* vectors = shared.vectors[slot];
    if constexpr (!S::kPingPong) join_parts(params, consumer, scheduler.rank(), note, acc, own, vectors);
    if (own.rows > 0) epilogue.run(acc, own, note.padding, vectors);
    mbarrier_arrive(shared_address(&shared.vectors_empty[slot]));
  }
  if (count == 0 && params.schedule.split > 1) ClusterJoin<Mainloop>::attend();  // the groups left this cluster no tile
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
    if (warp == 3) prefetch_first_tile(params, shared);
    multiply_tiles(params, shared, warp);
  } else {
    if constexpr (S::kConsumers > 1) setmaxnreg_dec<S::kProducerRegisters>();
    if (__any_sync(kWholeWarp, helper > 0)) {
      if (helper == 1) {
        load_vectors(params, shared);
      } else {
        wait_for_barrier_init(params);
        if constexpr (S::kHasCopiers) {
          const Ring<Mainloop> ring(shared, params.staging);
          if (params.staging.a_by_copiers) copy_a(params.job, params.schedule, params.operands.a, ring, helper - 2);
        }
      }
    } else {
      load_operands(params, shared);
    }
    __syncwarp();
    if (params.schedule.split > 1) ClusterJoin<Mainloop>::attend();
  }
  // A block's shared memory must outlive the others' reads of it and their arrivals at its barriers.
  if (S::kConsumers > 1 && params.schedule.multicast > 1) cluster_sync_relaxed();
  if (params.schedule.split > 1) cluster_wait();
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
  schedule.stride = clusters;
  return launch_kernel<gemm<Mainloop>>(
      launch, {clusters * cluster, S::kThreads, sizeof(Shared<Mainloop>), int(cluster)}, params);
}

}  // namespace fusedops::hopper
