// The mainloop for int4 and int8 weights. They lie along the tile's rows, packed in the order in which threads hold
// wgmma's A operand, so they reach shared memory by plain copies and are decoded in registers.
#pragma once

#include "../hopper/kernel.cuh"
#include "abi.h"
#include "copies.cuh"
#include "decode.cuh"

namespace fusedops::hopper {

// A stage holds kDepth of K: a's tile, then the codes of each strip of 64 rows.
template <typename S, int kBits, int kDepth, int kBatch = (kDepth > 64 ? 4 : 2)>
struct Integer {
  using Shape = S;
  static constexpr int kStrips = S::kRows / 64, kSteps = kDepth / 16, kMostGroups = kDepth / 32;
  static constexpr int kBytesPerDepth = 64 * kBits / 8, kStripBytes = kDepth * kBytesPerDepth;
  static constexpr int kSlabBytes = S::kCols * 128, kRightBytes = kDepth / 64 * kSlabBytes;
  static constexpr int kStageBytes = kRightBytes + kStrips * kStripBytes, kBytesPerFill = kRightBytes;
  static_assert(!S::kPingPong && kSteps / kBatch * S::kBlocks % 2 == 0);

  struct alignas(16) Scales {
    uint2 of[kStrips][kMostGroups][32];
  };
  struct Operands {
    OperandCopy right;
    const uint8_t *codes, *scales;
    int padded_depth, groups, group_shift, prefetch_blocks;
  };

  static __device__ __forceinline__ void fill(const Operands& operands, const Job&, const Tile& tile, int block,
                                              const StageFill& to) {
    const int depth = block * kDepth;
    // Stale codes past the end of K decode to finite values, and meet zeros of a. Stale rows are never stored.
    const int code_bytes = min(kDepth, operands.padded_depth - depth) * kBytesPerDepth;
    const int scale_bytes = max(kDepth >> operands.group_shift, 1) * PackedSizes::kGroupBytes;
#pragma unroll 1
    for (int i = 0; i < kStrips && tile.row + i * 64 < tile.row_end; ++i) {
      const int64_t strip = static_cast<uint32_t>(tile.row) / 64 + i;
      const int64_t group = strip * operands.groups + (depth >> operands.group_shift);
      copy_extra(to, to.stage + kRightBytes + i * kStripBytes,
                 operands.codes + (strip * operands.padded_depth + depth) * kBytesPerDepth, code_bytes);
      copy_extra(to, to.scales + i * sizeof(Scales::of[0]), operands.scales + group * PackedSizes::kGroupBytes,
                 scale_bytes);
    }
    if (!to.prefetch_only) copy_operand(to, 0, operands.right, operands.right.map, tile.col, depth, 0, to.multicast > 1);
  }

  // Decodes a batch of steps while the tensor cores work on the one before it.
  template <typename T>
  static __device__ __forceinline__ void multiply_as(int group_shift, Consumer<Integer>& consumer, int blocks,
                                                     typename S::Sums& sums) {
    constexpr Input kInput = std::is_same_v<T, __half> ? Input::kFloat16 : Input::kBFloat16;
    constexpr int kWordsPerStep = kBits / 4, kVectors = kSteps * kWordsPerStep / 4;
    const int thread = threadIdx.x % 128, first_strip = consumer.team_row() / 64;
    uint32_t previous = 0;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      const uint8_t* stage = consumer.await_stage();
      const uint4* codes = reinterpret_cast<const uint4*>(stage + kRightBytes + first_strip * kStripBytes) + thread;
      const Scales& scales = consumer.shared.scales[consumer.stage];
      const uint64_t right = describe(shared_address(stage));
      alignas(16) uint32_t words[S::kBlocks][kVectors * 4];
      uint2 groups[S::kBlocks][kMostGroups];
#pragma unroll
      for (int i = 0; i < S::kBlocks; ++i) {
#pragma unroll
        for (int j = 0; j < kVectors; ++j) reinterpret_cast<uint4*>(words[i])[j] = codes[(i * kVectors + j) * 128];
#pragma unroll
        for (int j = 0; j < kMostGroups; ++j) groups[i][j] = scales.of[first_strip + i][j * 32 >> group_shift][thread / 4];
      }
#pragma unroll
      for (int batch = 0; batch < kSteps / kBatch * S::kBlocks; ++batch) {
        const int i = batch % S::kBlocks, first = batch / S::kBlocks * kBatch;
        uint32_t fragments[kBatch][4];
#pragma unroll
        for (int step = first; step < first + kBatch; ++step) {
          Decoder<T, kBits>(groups[i][step / 2]).decode(fragments[step - first], &words[i][step * kWordsPerStep]);
        }
        begin_products();
#pragma unroll
        for (int step = first; step < first + kBatch; ++step) {
          const uint64_t slab = right + step / 4 * kSlabBytes / 16;
          Wgmma<S::kCols>::template from_registers<kInput>(sums[i], fragments[step - first],
                                                           slab + step % 4 * kDepthStep<false>, step > 0 || block > 0);
        }
        commit_products();
        await_products<1>();
        if (batch == 0 && block > 0) consumer.release(previous);
      }
      previous = consumer.stage;
      consumer.advance();
    }
    await_products<0>();
    consumer.release(previous);
  }

  static __device__ __forceinline__ void multiply(const Operands& operands, const Job& job, Consumer<Integer>& consumer,
                                                  int blocks, typename S::Sums& sums) {
    __builtin_assume(blocks > 0);
    if (job.right.dtype == DType::kBFloat16) {
      multiply_as<__nv_bfloat16>(operands.group_shift, consumer, blocks, sums);
    } else {
      multiply_as<__half>(operands.group_shift, consumer, blocks, sums);
    }
#pragma unroll
    for (int i = 0; i < S::kBlocks; ++i) pin(sums[i]);
  }

  // The job is swapped: a is its right operand.
  static Status launch(const Launch& launch, const Job& job, const Plan& plan, const PackedWeight& weight) {
    const PackedSizes sizes(weight.encoding, weight.group_size, job.depth, job.left.extent);
    Params<Integer> params;
    Operands& operands = params.operands;
    operands.codes = weight.codes;
    operands.scales = weight.scales;
    operands.padded_depth = sizes.depth;
    operands.groups = sizes.groups;
    operands.group_shift = group_shift(weight.group_size);
    operands.prefetch_blocks = knob(7, S::kStages);
    FUSEDOPS_TRY(encode_operand(operands.right, job.right, job, S::kCols, kDepth, plan.multicast));
    return launch_gemm(launch, job, plan, kDepth, params);
  }
};

}  // namespace fusedops::hopper
