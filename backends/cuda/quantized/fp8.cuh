// The mainloop for e4m3 operands. The tensor cores multiply one group of K at a time, since they keep only about 14
// bits of a sum; each group's product is then scaled by row and by column and added to the float32 sums.
#pragma once

#include "../hopper/kernel.cuh"
#include "copies.cuh"
#include "fp8_operand.h"

namespace fusedops::hopper {

template <typename S, int kMode = 0>
struct Fp8 {
  using Shape = S;
  static constexpr int kMostGroups = S::kCols <= 128 && S::kRows <= 128 ? kFp8Depth / 32 : 1;
  static constexpr int kWidth = S::kCols < 128 ? S::kCols : 128;  // of one product
  static constexpr int kLeftBytes = S::kRows * kFp8Depth;
  static constexpr int kStageBytes = kLeftBytes + S::kCols * kFp8Depth, kBytesPerFill = kStageBytes;

  struct alignas(16) Scales {
    float of[kMostGroups][S::kRows + S::kCols];
  };
  struct Side {
    OperandCopy codes;
    const float* scales;
    int padded_extent, group_shift;
  };
  struct Operands {
    Side left, right;
    int groups_per_stage, prefetch_blocks;
  };

  static __device__ __forceinline__ void copy_scales(const StageFill& to, int slot, const Side& side, int start,
                                                     int count, int depth) {
    const float* source = side.scales + int64_t{depth >> side.group_shift} * side.padded_extent + start;
    count = min(count, side.padded_extent - start);
    if (count > 0) copy_extra(to, to.scales + slot * 4, source, count * 4);
  }

  static __device__ __forceinline__ void fill(const Operands& operands, const Job&, const Tile& tile, int block,
                                              const StageFill& to) {
    const Side &left = operands.left, &right = operands.right;
#pragma unroll 1
    for (int group = 0; group < (kMostGroups > 1 ? operands.groups_per_stage : 1); ++group) {
      const int depth = block * kFp8Depth + (group << left.group_shift), slot = group * (S::kRows + S::kCols);
      copy_scales(to, slot, left, tile.row, S::kRows, depth);
      copy_scales(to, slot + S::kRows, right, tile.col, S::kCols, depth);
    }
    // The maps count pairs of codes.
    copy_operand(to, 0, left.codes, left.codes.map, tile.row, block * kFp8Depth / 2, 0, false);
    copy_operand(to, kLeftBytes, right.codes, right.codes.map, tile.col, block * kFp8Depth / 2, 0, to.multicast > 1);
  }

  // Adds the product of kSteps * 32 of K, from step `first` of the stage on.
  template <int kSteps>
  static __device__ __forceinline__ void add_group(const Consumer<Fp8>& consumer, const uint8_t* memory, int first,
                                                   const float* scales, typename S::Sums& sums) {
    const uint32_t stage = shared_address(memory);
    const uint64_t left = describe(stage + consumer.team_row() * 128) + first * kDepthStep<false>;
    const uint64_t right = describe(stage + kLeftBytes) + first * kDepthStep<false>;
    const float* row_scales = scales + consumer.warp_row() + consumer.lane / 4;
    const float2* col_scales = reinterpret_cast<const float2*>(scales + S::kRows) + consumer.lane % 4;
    uint32_t fragments[kSteps][4];
    if constexpr (kMode & 2) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        load_matrices(fragments[step], memory + swizzled(consumer.warp_row() + consumer.lane % 16, (first + step) * 32 + consumer.lane / 16 * 16), false);
      }
    }
#pragma unroll
    for (int part = 0; part < S::kBlocks * S::kCols / kWidth; ++part) {
      const int block = part % S::kBlocks, col = part / S::kBlocks * kWidth;
      float product[kWidth / 2];
      begin_products();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if constexpr (kMode & 2) {
          Wgmma<kWidth>::template from_registers<Input::kE4M3>(product, fragments[step], right + col * 128 / 16 + step * kDepthStep<false>, step > 0);
        } else {
        Wgmma<kWidth>::template from_shared<Input::kE4M3>(product, left + block * 64 * 128 / 16 + step * kDepthStep<false>,
                                                          right + col * 128 / 16 + step * kDepthStep<false>, step > 0);
        }
      }
      commit_products();
      float row_scale[2] = {row_scales[block * 64], row_scales[block * 64 + 8]};
      if constexpr (kMode & 1) row_scale[0] *= scales[S::kRows + col], row_scale[1] *= scales[S::kRows + col];
      await_products<0>();
      pin(product);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const float2 col_scale = kMode & 1 ? float2{1, 1} : col_scales[col / 2 + i / 4 * 4];
        float& sum = sums[block][col / 2 + i];
        sum = fmaf(product[i] * (i % 2 ? col_scale.y : col_scale.x), row_scale[i / 2 % 2], sum);
      }
    }
  }

  static __device__ __forceinline__ void multiply(const Operands& operands, const Job&, Consumer<Fp8>& consumer,
                                                  int blocks, typename S::Sums& sums) {
#pragma unroll
    for (int i = 0; i < S::kBlocks * S::kCols / 2; ++i) sums[i % S::kBlocks][i / S::kBlocks] = 0.0f;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, consumer.advance()) {
      const uint8_t* stage = consumer.await_stage();
      const Scales& scales = consumer.shared.scales[consumer.stage];
      if (kMostGroups == 1 || operands.groups_per_stage == 1) {
        add_group<4>(consumer, stage, 0, scales.of[0], sums);
      } else {
#pragma unroll 1
        for (int step = 0; step < 4; ++step) {
          add_group<1>(consumer, stage, step, scales.of[step * operands.groups_per_stage / 4], sums);
        }
      }
      __syncwarp();
      consumer.release(consumer.stage);
    }
  }

  static Status describe_side(Side& side, const PackedWeight& packed, const Job& job, int64_t extent, int tile_extent,
                              int parts) {
    const PackedSizes sizes(Encoding::kFp8, packed.group_size, job.depth, extent);
    side.scales = reinterpret_cast<const float*>(packed.scales);
    side.padded_extent = sizes.cols;
    side.group_shift = group_shift(packed.group_size);
    Job in_pairs = job;
    in_pairs.depth = sizes.depth / 2;
    const Matrix pairs{const_cast<uint8_t*>(packed.codes), 0, in_pairs.depth, 1, DType::kFloat16};
    return encode_operand(side.codes, {pairs, 1, extent, Layout::kRow}, in_pairs, tile_extent, kFp8Depth / 2, parts);
  }

  static Status launch(const Launch& launch, const Job& job, const Plan& plan, const PackedWeight& weight) {
    const int group_size = weight.group_size ? weight.group_size : kFp8Depth;
    PackedWeight a;
    FUSEDOPS_TRY(quantize_to_fp8(launch, plan.swap ? job.right : job.left, job.depth, group_size, a));
    Params<Fp8> params;
    Operands& operands = params.operands;
    operands.groups_per_stage = kFp8Depth / group_size;
    operands.prefetch_blocks = knob(7, S::kStages);
    FUSEDOPS_TRY(describe_side(operands.left, plan.swap ? weight : a, job, job.left.extent, S::kRows, 1));
    FUSEDOPS_TRY(describe_side(operands.right, plan.swap ? a : weight, job, job.right.extent, S::kCols, plan.multicast));
    return launch_gemm(launch, job, plan, kFp8Depth, params);
  }
};

}  // namespace fusedops::hopper
