// The mainloop for float32 at full accuracy (split/product.cuh). A is read as it lies and split in registers; B comes
// from presplit().
#include "../split/product.cuh"
#include "kernel.cuh"

namespace fusedops::hopper {
namespace {

template <typename S>
struct Split : MainloopDefaults {
  using Shape = S;
  static constexpr bool kLoadsEarly = true, kEveryLaneReleases = true;
  using Product = split::Product<S::kCols>;
  struct alignas(16) Scales {
    split::ColumnNote of_col[S::kCols];
  };
  struct Operands {
    OperandCopy a;
    split::Presplit b;
    int prefetch_blocks;
    bool a_is_ready;  // before the presplit pass, which has itself waited for whatever wrote A, has ended
  };
  static constexpr int kABytes = S::kRows * split::kBlockK * 4, kPlaneBytes = S::kCols * 128;
  static constexpr int kBBytes = 2 * kPlaneBytes;
  // Taking turns at the tensor cores keeps one consumer splitting while the other multiplies.
  static constexpr bool kTakeTurns = S::kConsumers > 1;
  static constexpr int kFirstBarrier = 2;  // each consumer has a named barrier
  static_assert(S::kBlocks == 1 && !S::kPingPong);

  static __device__ void prefetch_maps(const Operands& operands, const Job& job) {
    if (is_aligned(job.a.layout)) prefetch_tensormap(operands.a.map);
  }

  // The first lanes have the slabs of A, and the last two a record's planes and its notes.
  struct Producer {
    static constexpr int kRecordBytes = kBBytes + sizeof(Scales);
    const int lane = threadIdx.x % 32;
    const split::Presplit& b;
    const bool gated;
    BoxCursor a;
    const uint8_t* source;
    bool a_is_early;

    __device__ Producer(const Operands& operands, const Job& job, bool, int)
        : b(operands.b), gated(job.b.up), a(operands.a, lane, false, 0), a_is_early(operands.a_is_ready) {}

    __device__ void start(const Tile& tile) {
      a.start(tile.row, tile.first_block, tile.batch);
      source = b.first_record<S::kCols>(tile, gated) + lane % 2 * kBBytes;
    }

    // Only the first block: more would hold up the presplit pass.
    __device__ __forceinline__ void load_early(uint32_t target, uint32_t barrier) {
      if (a_is_early) a.copy(true, {target, 0, 0, barrier}, target);
    }

    __device__ __forceinline__ void fill(const StageFill& to) {
      to.expect((to.skip_a ? 0 : kABytes) + (to.skip_b ? 0 : kRecordBytes));
      if (!a_is_early) a.copy(!to.skip_a, to, to.a);
      a_is_early = false;
      if (lane >= 30 & !to.prefetch_only & !to.skip_b) {
        cp_async_bulk(lane % 2 ? to.scales : to.b, source, lane % 2 ? sizeof(Scales) : kBBytes, to.barrier);
      }
      source += kRecordBytes;
    }
  };

  static __device__ __forceinline__ void start_products(const Product& product, split::Fragments (&a)[4],
                                                        const uint8_t* planes, Consumer<Split>& consumer,
                                                        bool takes_turn, typename Product::Accumulators& partial) {
    const auto wgmma = [&](const uint32_t (&fragment)[4], int plane, int step, bool add) {
      const uint64_t b = smem_descriptor(shared_address(planes)) + plane * kPlaneBytes / 16;
      Wgmma<S::kCols>::template from_registers<Input::kFloat16>(partial, fragment, b + step * kDescriptorStep<false>,
                                                                add);
    };
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      product.split(step, a[step]);
      if (step == 0 && takes_turn) consumer.wait_turn();
      wgmma_fence();
      wgmma(a[step].low, 0, step, step > 0);
      wgmma(a[step].shrunk, 1, step, true);
      if (S::kCols >= 64 && step < 3) end_basic_block(consumer.stage);
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if (step == 2 && takes_turn) consumer.pass_turn();  // the other consumer takes about two products to wake
      wgmma(a[step].high, 0, step, true);
    }
    wgmma_commit();
  }

  // Else the addresses of every loop below are worked out ahead of them all, and spill.
  static __device__ __forceinline__ int opaque_row(const Consumer<Split>& consumer) {
    int row = consumer.warp_row() + consumer.lane / 4;
    asm volatile("" : "+r"(row));
    return row;
  }

  static __device__ const split::ColumnNote* notes_of(const Consumer<Split>& consumer, int block) {
    return consumer.shared.scales[consumer.b_stage(block)].of_col;
  }

  static __device__ __forceinline__ void add_products(Product& product, const split::ColumnNote* notes,
                                                      typename Product::Accumulators& partial) {
    wgmma_wait<0>();
    pin(partial);
    product.add(partial, notes);
  }

  static __device__ __forceinline__ void release_stage(Consumer<Split>& consumer) {
    consumer.release(consumer.stage);
    consumer.advance();
  }

  // Stops at a block that must be taken in bands, or at `end`, where it keeps the last stage and returns true.
  template <bool kColDense>
  static __device__ __forceinline__ bool multiply_whole(Consumer<Split>& consumer, int& block, int end,
                                                        Product& product, typename Product::Accumulators& partial) {
    const int row = opaque_row(consumer);
#pragma unroll 1
    for (;; release_stage(consumer)) {
      const split::StagedRows<kColDense, S::kRows> rows{consumer.wait_full(), row};
      if (rarely(product.load(block, rows, notes_of(consumer, block)))) return false;
      split::Fragments a[4];
      start_products(product, a, consumer.b(block), consumer, kTakeTurns, partial);
      product.record(block, rows, a);
      add_products(product, notes_of(consumer, block), partial);
      if (++block == end) return true;
    }
  }

  // One block. It stays out of the loop above, whose every instruction counts.
  static __device__ __forceinline__ void multiply_in_bands(Consumer<Split>& consumer, int block, bool col_dense,
                                                           Product& product, typename Product::Accumulators& partial) {
#pragma unroll 1
    for (bool first = true;; first = false) {
      product.load_band(split::AnyStagedRows<S::kRows>{consumer.a(), opaque_row(consumer), col_dense}, first);
      const bool more =
          barrier_any<split::kRegionThreads>(kFirstBarrier + consumer.warpgroup(), product.keep_band(block, first));
      split::Fragments a[4];
      start_products(product, a, consumer.b(block), consumer, kTakeTurns && first, partial);
      add_products(product, notes_of(consumer, block), partial);
      if (!more) return;
    }
  }

  static __device__ __forceinline__ void multiply(const Operands& operands, const Job& job, Consumer<Split>& consumer,
                                                  const Tile& tile, typename S::Accumulators& acc) {
    // Only repairs need the tile's place, and the loops have no registers to spare for it.
    const Tile in_local_memory = tile;
    asm volatile("" ::"l"(&in_local_memory) : "memory");
    split::Trail<S::kCols> trail;
    Product product(acc[0], trail);
    typename Product::Accumulators partial = {};  // unless it is set, its registers stay taken through the epilogue
    pin(partial);
    const bool col_dense = operands.a.col_dense;
#pragma unroll 1
    for (int block = 0;; release_stage(consumer)) {
      const int end = block < trail.midway(tile.blocks) ? trail.midway(tile.blocks) : tile.blocks;
      if (!(col_dense ? multiply_whole<true>(consumer, block, end, product, partial)
                      : multiply_whole<false>(consumer, block, end, product, partial))) {
        multiply_in_bands(consumer, block++, col_dense, product, partial);
      }
      if (block == tile.blocks) break;
      if (block == trail.midway(tile.blocks)) product.keep_midway();
    }
    // The consumer's own rows of the last stage serve as scratch memory.
    const int row = consumer.warpgroup_row();
    uint8_t* own = consumer.a() + row * (col_dense ? 256 : 128);
    const split::Region<S::kCols> region{job,
                                         operands.b,
                                         in_local_memory,
                                         row,
                                         kFirstBarrier + consumer.warpgroup(),
                                         {own, own + (col_dense ? 64 : S::kRows) * 128}};
    if (product.finish(region, partial)) fence_proxy_async();
    release_stage(consumer);
  }
};

template <typename S>
Status launch_split(const Launch& launch, const Job& job, const Plan& plan) {
  Params<Split<S>> params;
  params.operands.a_is_ready = is_aligned(job.a.layout) && !job.follows_repack;
  params.operands.prefetch_blocks = params.operands.a_is_ready ? 0 : 1;
  FUSEDOPS_TRY(split::presplit(launch, job, plan, params.operands.b));
  // Stale rows would call for audits.
  const OperandTile a{S::kRows, split::kBlockK, 1, params.operands.b.col_tiles, /*may_be_stale=*/false};
  FUSEDOPS_TRY(encode_operand(params.operands.a, job.a, job, a));
  return launch_gemm(launch, job, plan, split::kBlockK, params);
}

}  // namespace
}  // namespace fusedops::hopper

namespace fusedops {

Status launch_hopper_split(const Launch& launch, const Job& job, const Plan& plan) {
  return with_kernel<Family::kHopperSplit>(plan.kernel, [&](auto index) {
    return hopper::launch_split<hopper::TileShape<decltype(index)::value>>(launch, job, plan);
  });
}

}  // namespace fusedops
