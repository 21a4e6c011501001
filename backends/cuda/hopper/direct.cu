// The mainloop for operands that the tensor cores take as they are: float16, bfloat16 and TF32.
// One instance serves every dtype and layout, since only this short loop differs between them.
#include "kernel.cuh"

namespace fusedops::hopper {
namespace {

template <typename S>
struct Direct {
  using Shape = S;
  struct Scales {};
  struct Operands {
    OperandCopy left, right, up;
    int block_depth, prefetch_blocks;
  };
  static constexpr int kLeftBytes = S::kRows * 128, kRightBytes = S::kCols * 128;

  static __device__ void prefetch_maps(const Operands& operands, const Job& job) {
    if (is_aligned(job.left.layout)) prefetch_map(operands.left.map);
    prefetch_map(operands.right.map);
  }

  struct Loader {
    const Operands& operands;
    const bool to_pair, gated;
    const int depth;
    BoxCursor left, right;

    __device__ Loader(const Operands& operands, const Job& job, const Tile& tile, int multicast, int rank)
        : operands(operands),
          to_pair(S::kTeams > 1 && multicast > 1),
          gated(can_gate(S::kCols) && job.right.up),
          depth(tile.skipped_depth + tile.first_block * operands.block_depth),
          left(operands.left, tile.row, depth, operands.block_depth, tile.batch, 0),
          right(operands.right, tile.col, depth, operands.block_depth, tile.right_batch, to_pair ? rank : 0) {}

    __device__ __forceinline__ void fill(const StageFill& to) {
      to.expect((to.skip_left ? 0 : operands.left.bytes) + (to.skip_right ? 0 : operands.right.bytes << gated));
      if (!to.skip_left) left.copy(to, to.left, operands.left.map, false);
      if (!to.skip_right) {
        right.copy(to, to.right, operands.right.map, to_pair);
        if (gated) right.copy(to, to.right + kRightBytes / 2, operands.up.map, to_pair);
      }
      left.advance(), right.advance();
    }
  };

  static __device__ uint64_t describe_right(const Consumer<Direct>& consumer, int block) {
    return describe(shared_address(consumer.right(block)));
  }

  // Keeps one stage's products in flight while it issues the next one's.
  template <Input kInput, bool kCopied, bool kColDenseLeft, bool kColDenseRight>
  static __device__ __forceinline__ void from_shared(Consumer<Direct>& consumer, int blocks, typename S::Sums& sums) {
    uint32_t previous = 0;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      const uint32_t stage = shared_address(consumer.await_stage());
      if (kCopied) fence_for_async_reads();
      const uint64_t left = describe(stage + consumer.team_row() * 128), right = describe_right(consumer, block);
      begin_products();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
#pragma unroll
        for (int i = 0; i < S::kBlocks; ++i) {
          Wgmma<S::kCols>::template from_shared<kInput, kColDenseLeft, kColDenseRight>(
              sums[i], left + i * 64 * 128 / 16 + step * kDepthStep<kColDenseLeft>,
              right + step * kDepthStep<kColDenseRight>, step > 0 || block > 0);
        }
      }
      commit_products();
      if (S::kPingPong && block == blocks - 1) consumer.pass_turn();
      await_products<1>();
      if (block > 0) consumer.release(previous);
      previous = consumer.stage;
      consumer.advance();
    }
    await_products<0>();
    consumer.release(previous);
  }

  // The tensor cores cannot transpose TF32, so a left operand that is not dense along K goes through registers.
  // So does one that the copiers bring, since only the TMA unit rounds as it loads.
  template <bool kColDense, bool kRounds>
  static __device__ __forceinline__ void from_registers(Consumer<Direct>& consumer, int blocks,
                                                        float (&sums)[S::kCols / 2]) {
    const int row = consumer.warp_row() + consumer.lane / 4, depth = consumer.lane % 4;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, consumer.advance()) {
      const uint8_t* stage = consumer.await_stage();
      const uint64_t right = describe_right(consumer, block);
      uint32_t left[4][4];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float value =
            (kColDense ? load_col_dense<32> : load_row_dense<S::kRows>)(stage, row + i % 2 * 8, depth + i / 2 * 4);
        left[i / 4][i % 4] = kRounds ? round_to_tf32(value) : __float_as_uint(value);
      }
      begin_products();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        Wgmma<S::kCols>::template from_registers<Input::kTF32>(sums, left[step], right + step * kDepthStep<false>,
                                                               step > 0 || block > 0);
      }
      commit_products();
      await_products<0>();
      consumer.release(consumer.stage);
    }
  }

  template <Input kInput, bool kCopied = false>
  static __device__ __forceinline__ void multiply_halves(const Operands& operands, Consumer<Direct>& consumer,
                                                         int blocks, typename S::Sums& sums) {
    if constexpr (S::kHasCopiers && !kCopied) {
      if (consumer.staging.left_by_copiers) return multiply_halves<kInput, true>(operands, consumer, blocks, sums);
    }
    if constexpr (S::kCols >= 64) {
      if (operands.right.col_dense) {
        if (operands.left.col_dense) return from_shared<kInput, kCopied, true, true>(consumer, blocks, sums);
        return from_shared<kInput, kCopied, false, true>(consumer, blocks, sums);
      }
    }
    if (operands.left.col_dense) return from_shared<kInput, kCopied, true, false>(consumer, blocks, sums);
    from_shared<kInput, kCopied, false, false>(consumer, blocks, sums);
  }

  static __device__ __forceinline__ void multiply(const Operands& operands, const Job& job, Consumer<Direct>& consumer,
                                                  int blocks, typename S::Sums& sums) {
    __builtin_assume(blocks > 0);
    if (job.left.dtype == DType::kBFloat16) {
      multiply_halves<Input::kBFloat16>(operands, consumer, blocks, sums);
    } else if (job.left.dtype == DType::kFloat16) {
      multiply_halves<Input::kFloat16>(operands, consumer, blocks, sums);
    } else if (S::kHasCopiers && consumer.staging.left_by_copiers) {
      operands.left.col_dense ? from_registers<true, true>(consumer, blocks, sums[0])
                              : from_registers<false, true>(consumer, blocks, sums[0]);
    } else if (S::kPingPong || !operands.left.col_dense) {
      from_shared<Input::kTF32, false, false, false>(consumer, blocks, sums);
    } else {
      from_registers<true, false>(consumer, blocks, sums[0]);
    }
#pragma unroll
    for (int i = 0; i < S::kBlocks; ++i) pin(sums[i]);
  }
};

template <typename S>
Status launch_direct(const Launch& launch, const Job& job, const Plan& plan) {
  Params<Direct<S>> params;
  auto& operands = params.operands;
  const int depth = operands.block_depth = 128 / size_of(job.left.dtype), cols = S::kCols / (job.right.up ? 2 : 1);
  operands.prefetch_blocks = S::kCols <= 64 ? 8 : S::kResidents > 1 ? 4 : 2;
  const int64_t row_tiles = ceil_div(job.left.extent, S::kRows * (groups_along_rows(job) ? job.groups : 1));
  const OperandTile left{S::kRows, depth, 1, ceil_div(job.right.extent, cols), /*may_be_stale=*/true};
  const OperandTile right{cols, depth, plan.multicast, row_tiles, /*may_be_stale=*/true};
  FUSEDOPS_TRY(encode_operand(operands.left, job.left, job, left));
  FUSEDOPS_TRY(encode_operand(operands.right, job.right, job, right));
  if (job.right.up) {
    Operand up = job.right;
    up.data = up.up;
    FUSEDOPS_TRY(encode_operand(operands.up, up, job, right));
  }
  return launch_gemm(launch, job, plan, depth, params);
}

}  // namespace
}  // namespace fusedops::hopper

namespace fusedops {

Status launch_hopper(const Launch& launch, const Job& job, const Plan& plan) {
  return with_kernel<Family::kHopper>(plan.kernel, [&](auto index) {
    return hopper::launch_direct<hopper::TileShape<decltype(index)::value>>(launch, job, plan);
  });
}

}  // namespace fusedops
