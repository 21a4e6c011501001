// The mainloop for e4m3 operands. The tensor cores keep only about 14 bits of a sum, so they multiply one group of K at
// a time, and each group's product is scaled as it is added to the float32 accumulators. A strip of the weight shares
// its group scales, which makes that one multiply-add a value; the columns' own scales come once, at the end.
#pragma once

#include "../../common/quantized_abi.h"
#include "../hopper/kernel.cuh"
#include "fp8_operand.h"

namespace fusedops::hopper {

template <typename S>
struct Fp8 : MainloopDefaults {
  using Shape = S;
  static constexpr int kStrip = PackedSizes::kFp8Strip;
  static constexpr bool kSwapped = is_swapped_fp8(S::kCols);  // the weight lies along the tile's rows
  static constexpr int kTokens = kSwapped ? S::kCols : S::kRows, kColumns = kSwapped ? S::kRows : S::kCols;
  static constexpr int kStrips = ceil_div(kColumns, kStrip), kWidth = kSwapped ? S::kCols : kStrip;  // of one product
  static constexpr int kRowBytes = S::kRows * kFp8BlockK;
  static constexpr int kABytes = kRowBytes + S::kCols * kFp8BlockK, kBBytes = 0;  // nothing stays
  static_assert(S::kBlocks == 1 && !S::kPingPong && (!kSwapped || kStrips == 1));

  struct alignas(16) Scales {
    float of_token[kTokens + 4];  // from a multiple of four on, which a group's first token need not be
    float of_step[kStrips][4];    // a step is 32 of K
    float of_column[kColumns];    // only in a tile's last stage
  };
  struct Operands {
    Slabs a, b;  // they count pairs of codes
    Fp8Rows tokens;
    const float* weight_scales;
    int strips, steps;  // of the whole weight
    int columns_per_matrix, prefetch_blocks;
    bool short_groups;
    CUtensorMap maps[2];
  };

  static __device__ void prefetch_maps(const Operands& operands, const Job&) {
    prefetch_tensormap(operands.maps[0]), prefetch_tensormap(operands.maps[1]);
  }

  // What is not loaded belongs to results that are never stored.
  // Lanes 0 and 1 have the codes. Lane 2 has the tokens' scales, and the next ones each strip's for steps and columns.
  struct Producer {
    const int lane = threadIdx.x % 32, strip = (lane - 3) >> 1;
    const bool has_tokens = lane == 2, has_steps = lane > 2 && lane % 2, has_columns = lane > 2 && !has_steps;
    const Operands& operands;
    BoxCursor box;
    int blocks_left, token_bytes, strips;
    const float* source;

    __device__ Producer(const Operands& operands, const Job&, bool to_pair, int rank)
        : operands(operands),
          box(lane ? operands.b : operands.a, operands.maps[lane > 0], lane / 2, to_pair && lane, rank) {}

    __device__ void start(const Tile& tile) {
      const int before = tile.b_batch * operands.columns_per_matrix;  // the matrices of a stack lie side by side
      const int row = tile.row + (kSwapped ? before : 0), col = tile.col + (kSwapped ? 0 : before);
      const int token = (kSwapped ? col : row) & ~3, first_strip = (kSwapped ? row : col) / kStrip;
      box.start(lane ? col : row, tile.first_block, 0);
      blocks_left = tile.blocks;
      token_bytes = min(kTokens + 4, max(operands.tokens.padded_rows - token, 0)) * 4;
      strips = min(kStrips, operands.strips - first_strip);
      source = has_tokens ? operands.tokens.scales + int64_t{tile.first_block} * operands.tokens.padded_rows + token
                          : operands.weight_scales + int64_t{first_strip + strip} * (operands.steps + kStrip) +
                                (has_steps ? tile.first_block * 4 : operands.steps + (kSwapped ? row % kStrip : 0));
    }

    __device__ __forceinline__ void fill(const StageFill& to) {
      box.copy(!to.prefetch_only || lane == !kSwapped, to, to.a + lane * kRowBytes);
      if (to.prefetch_only) return;
      const int column_bytes = --blocks_left == 0 ? kColumns / kStrips * 4 : 0;
      to.expect(operands.a.bytes + operands.b.bytes + token_bytes + strips * (16 + column_bytes));
      const int bytes = has_tokens        ? token_bytes
                        : strip >= strips ? 0
                        : has_steps       ? 16
                        : has_columns     ? column_bytes
                                          : 0;
      const int offset = has_tokens  ? 0
                         : has_steps ? offsetof(Scales, of_step) + strip * 16
                                     : offsetof(Scales, of_column) + strip * kStrip * 4;
      if (bytes) to.copy_bytes(to.scales + offset, source, bytes);
      source += has_tokens ? operands.tokens.padded_rows : has_steps ? 4 : 0;
    }
  };

  // Where a thread's accumulator i lies in the tile.
  static __device__ int row_of(const Consumer<Fp8>& consumer, int i) {
    return consumer.warp_row() + consumer.lane / 4 + i / 2 % 2 * 8;
  }
  static __device__ int col_of(const Consumer<Fp8>& consumer, int i) {
    return i / 4 * 8 + consumer.lane % 4 * 2 + i % 2;
  }

  // Adds the product of kSteps steps, from step `first` of the stage on.
  template <int kSteps>
  static __device__ __forceinline__ void add_group(const Consumer<Fp8>& consumer, uint32_t stage, int first,
                                                   const Scales& scales, int skew, float (&acc)[S::kCols / 2]) {
    const uint64_t a = smem_descriptor(stage + consumer.warpgroup_row() * 128) + first * kDescriptorStep<false>;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const uint64_t b = smem_descriptor(stage + kRowBytes + strip * kStrip * 128) + first * kDescriptorStep<false>;
      float product[kWidth / 2], factors[kWidth / 2];
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        Wgmma<kWidth>::template from_shared<Input::kE4M3>(product, a + step * kDescriptorStep<false>,
                                                          b + step * kDescriptorStep<false>, step > 0);
      }
      wgmma_commit();
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        factors[i] = scales.of_token[skew + (kSwapped ? col_of(consumer, i) : row_of(consumer, i))] *
                     scales.of_step[strip][first];
      }
      wgmma_wait<0>();
      pin(product);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) acc[strip * kWidth / 2 + i] += product[i] * factors[i];
    }
  }

  static __device__ __forceinline__ void multiply(const Operands& operands, const Job&, Consumer<Fp8>& consumer,
                                                  const Tile& tile, typename S::Accumulators& all_acc) {
    int blocks = tile.blocks;
    const int skew = (kSwapped ? tile.col : tile.row) & 3;
    float (&acc)[S::kCols / 2] = all_acc[0];
    const auto finish_block = [&] {
      __syncwarp();
      consumer.release(consumer.stage);
      consumer.advance();
    };
    const auto for_each_block = [&](auto add_block) {
#pragma unroll 1
      for (;; finish_block()) {
        const uint32_t stage = shared_address(consumer.wait_full());
        add_block(stage, consumer.shared.scales[consumer.stage]);
        if (--blocks == 0) break;
      }
    };
#pragma unroll
    for (float& sum : acc) sum = 0.0f;
    if (operands.short_groups) {
      for_each_block([&](uint32_t stage, const Scales& scales) {
#pragma unroll 1
        for (int step = 0; step < 4; ++step) add_group<1>(consumer, stage, step, scales, skew, acc);
      });
    } else {
      for_each_block(
          [&](uint32_t stage, const Scales& scales) { add_group<4>(consumer, stage, 0, scales, skew, acc); });
    }
    const float* column_scales = consumer.shared.scales[consumer.stage].of_column;
#pragma unroll
    for (int i = 0; i < S::kCols / 2; ++i)
      acc[i] *= column_scales[kSwapped ? row_of(consumer, i) : col_of(consumer, i)];
    finish_block();
  }

  static Status launch(const Launch& launch, const Job& job, const Plan& plan, const PackedWeight& weight,
                       const Fp8Rows& tokens) {
    const Operand &input = kSwapped ? job.b : job.a, &columns = kSwapped ? job.a : job.b;
    const PackedSizes sizes(weight.encoding, weight.group_size, job.k, columns.count * columns.extent);
    Params<Fp8> params;
    Operands& operands = params.operands;
    operands.tokens = tokens;
    operands.columns_per_matrix = columns.extent;
    operands.weight_scales = reinterpret_cast<const float*>(weight.scales);
    operands.strips = sizes.strips;
    operands.steps = sizes.k / 32;
    operands.prefetch_blocks = S::kConsumers == 1 ? 5 : 2;
    operands.short_groups = weight.group_size && weight.group_size < kFp8BlockK;
    Job pairs = job;
    pairs.k = sizes.k / 2;
    const auto encode = [&](Slabs& slabs, CUtensorMap& map, const Operand& side, const OperandTile& tile) {
      void* codes = &side == &input ? tokens.codes : const_cast<uint8_t*>(weight.codes);
      const Operand matrix{{codes, 0, pairs.k, 1, DType::kFloat16}, 1, side.count * side.extent, Layout::kRow};
      return encode_operand(slabs, map, matrix, pairs, tile);
    };
    const OperandTile a{S::kRows, kFp8BlockK / 2, 1, readers_of_a(job, S::kCols), /*may_be_stale=*/true};
    const OperandTile b{S::kCols, kFp8BlockK / 2, plan.multicast, readers_of_b(job, S::kRows), /*may_be_stale=*/true};
    FUSEDOPS_TRY(encode(operands.a, operands.maps[0], job.a, a));
    FUSEDOPS_TRY(encode(operands.b, operands.maps[1], job.b, b));
    return launch_gemm(launch, job, plan, kFp8BlockK, params);
  }
};

}  // namespace fusedops::hopper
