// The mainloop for operands that the tensor cores take as they are: float16, bfloat16 and TF32.
// One instance serves every dtype and layout, since only this short loop differs between them.
#pragma once

#include "kernel.cuh"

namespace fusedops::hopper {

template <typename S>
struct Direct : MainloopDefaults {
  using Shape = S;
  struct Scales {};
  struct Operands {
    Slabs a, b;
    int prefetch_blocks, sides;  // the up matrix of a gated product is a third side, laid out as B is
    CUtensorMap maps[3];
  };
  static constexpr int kABytes = S::kRows * 128, kBBytes = S::kCols * 128;

  static Status encode(Operands& operands, const Job& job, const Plan& plan, bool may_be_stale) {
    const int k = 128 / size_of(job.a.dtype), cols = S::kCols / (job.b.up ? 2 : 1);
    operands.sides = job.b.up ? 3 : 2;
    operands.prefetch_blocks = S::kCols <= 64 ? 8 : S::kBlocksPerSm > 1 ? 4 : 2;
    const OperandTile a{S::kRows, k, 1, readers_of_a(job, cols), may_be_stale};
    const OperandTile b{cols, k, plan.multicast, readers_of_b(job, S::kRows), may_be_stale};
    FUSEDOPS_TRY(encode_operand(operands.a, operands.maps[0], job.a, job, a));
    FUSEDOPS_TRY(encode_operand(operands.b, operands.maps[1], job.b, job, b));
    Operand up = job.b;
    up.data = up.up;
    return up.data ? encode_operand(operands.b, operands.maps[2], up, job, b) : nullptr;
  }

  static __device__ void prefetch_maps(const Operands& operands, const Job& job) {
    if (!S::kHasCopiers || is_aligned(job.a.layout)) prefetch_tensormap(operands.maps[0]);
    prefetch_tensormap(operands.maps[1]);
  }

  // Eight lanes have the slabs of each side.
  struct Producer {
    const int side = threadIdx.x % 32 / 8;
    const bool is_a = side == 0, loads;
    const int a_bytes, b_bytes;
    BoxCursor box;

    __device__ Producer(const Operands& operands, const Job&, bool to_pair, int rank)
        : loads(side < operands.sides),
          a_bytes(operands.a.bytes),
          b_bytes(operands.b.bytes * (operands.sides - 1)),
          box(is_a ? operands.a : operands.b, operands.maps[min(side, 2)], threadIdx.x % 8, to_pair && !is_a, rank) {}

    __device__ void start(const Tile& tile) {
      box.start(is_a ? tile.row : tile.col, tile.first_block, is_a ? tile.batch : tile.b_batch, tile.first_k);
    }

    __device__ __forceinline__ void fill(const StageFill& to) {
      to.expect((to.skip_a ? 0 : a_bytes) + (to.skip_b ? 0 : b_bytes));
      box.copy(loads & !(is_a ? to.skip_a : to.skip_b), to, is_a ? to.a : to.b + side / 2 * kBBytes / 2);
    }
  };

  template <typename Mainloop>
  static __device__ uint64_t b_descriptor(const Consumer<Mainloop>& consumer, int block) {
    return smem_descriptor(shared_address(consumer.b(block)));
  }

  // Keeps one stage's products in flight while it issues the next one's.
  template <Input kInput, bool kCopied, bool kColDenseA, bool kColDenseB, typename Mainloop>
  static __device__ __forceinline__ void from_shared(Consumer<Mainloop>& consumer, int blocks,
                                                     typename S::Accumulators& acc, bool adds = false) {
    uint32_t previous = 0;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      const uint32_t stage = shared_address(consumer.wait_full());
      if (kCopied) fence_proxy_async();
      const uint64_t a = smem_descriptor(stage + consumer.warpgroup_row() * 128), b = b_descriptor(consumer, block);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
#pragma unroll
        for (int i = 0; i < S::kBlocks; ++i) {
          Wgmma<S::kCols>::template from_shared<kInput, kColDenseA, kColDenseB>(
              acc[i], a + i * 64 * 128 / 16 + step * kDescriptorStep<kColDenseA>,
              b + step * kDescriptorStep<kColDenseB>, step > 0 || block > 0 || adds);
        }
      }
      wgmma_commit();
      if (S::kPingPong && block == blocks - 1) consumer.pass_turn();
      wgmma_wait<1>();
      if (block > 0) consumer.release(previous);
      previous = consumer.stage;
      consumer.advance();
    }
    wgmma_wait<0>();
    consumer.release(previous);
  }

  // The tensor cores cannot transpose TF32, so an A that is not dense along K goes through registers.
  // So does one that the copiers bring, since only the TMA unit rounds as it loads.
  template <bool kColDense, bool kRounds, typename Mainloop>
  static __device__ __forceinline__ void from_registers(Consumer<Mainloop>& consumer, int blocks,
                                                        float (&acc)[S::kCols / 2]) {
    const int row = consumer.warp_row() + consumer.lane / 4, k = consumer.lane % 4;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, consumer.advance()) {
      const uint8_t* stage = consumer.wait_full();
      const uint64_t b = b_descriptor(consumer, block);
      uint32_t a[4][4];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float value =
            (kColDense ? load_col_dense<32> : load_row_dense<S::kRows>)(stage, row + i % 2 * 8, k + i / 2 * 4);
        a[i / 4][i % 4] = kRounds ? round_to_tf32(value) : __float_as_uint(value);
      }
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        Wgmma<S::kCols>::template from_registers<Input::kTF32>(acc, a[step], b + step * kDescriptorStep<false>,
                                                               step > 0 || block > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      consumer.release(consumer.stage);
    }
  }

  template <Input kInput, bool kCopied = false>
  static __device__ __forceinline__ void multiply_halves(const Operands& operands, Consumer<Direct>& consumer,
                                                         int blocks, typename S::Accumulators& acc) {
    if constexpr (S::kHasCopiers && !kCopied) {
      if (consumer.staging.a_by_copiers) return multiply_halves<kInput, true>(operands, consumer, blocks, acc);
    }
    if constexpr (S::kCols >= 64) {
      if (operands.b.col_dense) {
        if (operands.a.col_dense) return from_shared<kInput, kCopied, true, true>(consumer, blocks, acc);
        return from_shared<kInput, kCopied, false, true>(consumer, blocks, acc);
      }
    }
    if (operands.a.col_dense) return from_shared<kInput, kCopied, true, false>(consumer, blocks, acc);
    from_shared<kInput, kCopied, false, false>(consumer, blocks, acc);
  }

  template <typename Mainloop>
  static __device__ __forceinline__ void multiply_tf32(const Operands& operands, Consumer<Mainloop>& consumer,
                                                       int blocks, typename S::Accumulators& acc) {
    if (S::kHasCopiers && consumer.staging.a_by_copiers) {
      operands.a.col_dense ? from_registers<true, true>(consumer, blocks, acc[0])
                           : from_registers<false, true>(consumer, blocks, acc[0]);
    } else if (S::kPingPong || !operands.a.col_dense) {
      from_shared<Input::kTF32, false, false, false>(consumer, blocks, acc);
    } else {
      from_registers<true, false>(consumer, blocks, acc[0]);
    }
  }

  static __device__ __forceinline__ void multiply(const Operands& operands, const Job& job, Consumer<Direct>& consumer,
                                                  const Tile& tile, typename S::Accumulators& acc) {
    const int blocks = tile.blocks;
    __builtin_assume(blocks > 0);
    if (job.a.dtype == DType::kBFloat16) {
      multiply_halves<Input::kBFloat16>(operands, consumer, blocks, acc);
    } else if (job.a.dtype == DType::kFloat16) {
      multiply_halves<Input::kFloat16>(operands, consumer, blocks, acc);
    } else {
      multiply_tf32(operands, consumer, blocks, acc);
    }
#pragma unroll
    for (int i = 0; i < S::kBlocks; ++i) pin(acc[i]);
  }
};

}  // namespace fusedops::hopper
