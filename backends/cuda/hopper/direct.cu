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
    int prefetch_blocks;
  };
  static constexpr int kLeftBytes = S::kRows * 128, kRightBytes = S::kCols * 128;

  static __device__ void prefetch_maps(const Operands& operands, const Job& job) {
    if (is_aligned(job.left.layout)) prefetch_map(operands.left.map);
    prefetch_map(operands.right.map);
  }

  // Eight lanes have the slabs of the left operand, eight those of the right one, and eight those of the up matrix.
  struct Loader {
    const int side = threadIdx.x % 32 / 8;
    const bool is_left = side == 0, loads;
    const int left_bytes, right_bytes;
    BoxCursor box;

    __device__ Loader(const Operands& operands, const Job& job, bool to_pair, int rank)
        : loads(side < (job.right.up ? 3 : 2)),
          left_bytes(operands.left.bytes),
          right_bytes(operands.right.bytes * (job.right.up ? 2 : 1)),
          box(is_left     ? operands.left
              : side == 2 ? operands.up
                          : operands.right,
              threadIdx.x % 8, to_pair && !is_left, rank) {}

    __device__ void start(const Tile& tile) {
      box.start(is_left ? tile.row : tile.col, tile.first_block, is_left ? tile.batch : tile.right_batch,
                tile.first_depth);
    }

    __device__ __forceinline__ void fill(const StageFill& to) {
      to.expect((to.skip_left ? 0 : left_bytes) + (to.skip_right ? 0 : right_bytes));
      box.copy(loads & !(is_left ? to.skip_left : to.skip_right), to,
               is_left ? to.left : to.right + side / 2 * kRightBytes / 2);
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
  const int depth = 128 / size_of(job.left.dtype), cols = S::kCols / (job.right.up ? 2 : 1);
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
