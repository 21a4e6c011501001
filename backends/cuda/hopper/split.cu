// The mainloop for float32 at full accuracy (split/product.cuh). A is read as it lies and split in registers; B comes
// from presplit().
#include "../split/product.cuh"
#include "kernel.cuh"

namespace fusedops::hopper {
namespace {

template <typename S>
struct Split {
  using Shape = S;
  using Product = split::Product<S::kCols>;
  struct alignas(16) Scales {
    split::ColumnNote of_col[S::kCols];
  };
  struct Operands {
    OperandCopy a;
    split::Presplit b;
    int prefetch_blocks;
  };
  static constexpr int kABytes = S::kRows * split::kBlockK * 4, kPlaneBytes = S::kCols * 128;
  static constexpr int kBBytes = 2 * kPlaneBytes;
  // Taking turns at the tensor cores keeps one consumer splitting while the other multiplies.
  static constexpr bool kTakeTurns = S::kConsumers > 1;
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

    __device__ Producer(const Operands& operands, const Job& job, bool, int)
        : b(operands.b), gated(job.b.up), a(operands.a, lane, false, 0) {}

    __device__ void start(const Tile& tile) {
      a.start(tile.row, tile.first_block, tile.batch);
      source = b.record(tile.b_batch, uint32_t(tile.col) * (gated ? 2 : 1) / S::kCols, tile.first_block) +
               lane % 2 * kBBytes;
    }

    __device__ __forceinline__ void fill(const StageFill& to) {
      to.expect((to.skip_a ? 0 : kABytes) + (to.skip_b ? 0 : kRecordBytes));
      a.copy(!to.skip_a, to, to.a);
      if (lane >= 30 & !to.prefetch_only & !to.skip_b) {
        cp_async_bulk(lane % 2 ? to.scales : to.b, source, lane % 2 ? sizeof(Scales) : kBBytes, to.barrier);
      }
      source += kRecordBytes;
    }
  };

  static __device__ __forceinline__ void start_products(const Product& product, split::Fragments (&a)[4],
                                                        const uint8_t* planes, Consumer<Split>& consumer,
                                                        typename Product::Accumulators& partial) {
    const auto wgmma = [&](const uint32_t (&fragment)[4], int plane, int step, bool add) {
      const uint64_t b = smem_descriptor(shared_address(planes)) + plane * kPlaneBytes / 16;
      Wgmma<S::kCols>::template from_registers<Input::kFloat16>(partial, fragment, b + step * kDescriptorStep<false>,
                                                                add);
    };
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      product.split(step, a[step]);
      if (step == 0 && kTakeTurns) consumer.wait_turn();
      wgmma_fence();
      wgmma(a[step].low, 0, step, step > 0);
      wgmma(a[step].shrunk, 1, step, true);
      if (S::kCols >= 64 && step < 3) end_basic_block(consumer.stage);
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if (step == 2 && kTakeTurns) consumer.pass_turn();  // the other consumer takes about two products to wake
      wgmma(a[step].high, 0, step, true);
    }
    wgmma_commit();
  }

  // Keeps the last stage.
  template <bool kColDense>
  static __device__ __forceinline__ void multiply_blocks(Consumer<Split>& consumer, int blocks, Product& product,
                                                         typename Product::Accumulators& partial) {
#pragma unroll 1
    for (int block = 0;; consumer.advance()) {
      const split::StagedRows<kColDense, S::kRows> rows{consumer.wait_full(), consumer.warp_row()};
      const split::ColumnNote* notes = consumer.shared.scales[consumer.b_stage(block)].of_col;
      product.load(rows);
      split::Fragments a[4];
      start_products(product, a, consumer.b(block), consumer, partial);
      product.record(block, rows, a, notes);
      wgmma_wait<0>();
      pin(partial);
      product.add(partial, notes);
      if (++block == blocks) break;
      __syncwarp();
      consumer.release(consumer.stage);
    }
  }

  static __device__ __forceinline__ void multiply(const Operands& operands, const Job& job, Consumer<Split>& consumer,
                                                  const Tile& tile, typename S::Accumulators& acc) {
    Product product(acc[0]);
    typename Product::Accumulators partial;
    const bool col_dense = operands.a.col_dense;
    col_dense ? multiply_blocks<true>(consumer, tile.blocks, product, partial)
              : multiply_blocks<false>(consumer, tile.blocks, product, partial);
    // The consumer's own rows of the last stage serve as scratch memory.
    const int row = consumer.warpgroup_row();
    uint8_t* own = consumer.a() + row * (col_dense ? 256 : 128);
    const split::Region<S::kCols> region{
        job, tile, row, 2 + consumer.warpgroup(), {own, own + (col_dense ? 64 : S::kRows) * 128}};
    if (product.finish(region, partial)) fence_proxy_async();
    __syncwarp();
    consumer.release(consumer.stage);
    consumer.advance();
  }
};

template <typename S>
Status launch_split(const Launch& launch, const Job& job, const Plan& plan) {
  Params<Split<S>> params;
  params.operands.prefetch_blocks = 1;  // more would hold up the presplit pass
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
