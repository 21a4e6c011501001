// The mainloop for int4 and int8 weights. They lie along the tile's rows, packed in the order in which threads hold
// wgmma's A operand, so they reach shared memory by plain copies and are decoded in registers.
#pragma once

#include "../../common/quantized_abi.h"
#include "../hopper/kernel.cuh"
#include "decode.cuh"
#include "stages.h"

namespace fusedops::hopper {

// A stage holds a's tile, then the codes of each strip of 64 rows. It is kInt4BlockK deep, or as many bytes of int8.
template <typename S, int kInt4BlockK>
struct Integer : MainloopDefaults {
  using Shape = S;
  static constexpr int block_k_for(int bits) { return integer_block_k(kInt4BlockK, bits); }
  static constexpr int kStrips = S::kRows / 64, kStripBytes = block_k_for(8) * 64;
  static constexpr int kSlabBytes = S::kCols * 128, kSlabsBytes = kInt4BlockK / 64 * kSlabBytes;
  static constexpr int kABytes = kSlabsBytes + kStrips * kStripBytes, kBBytes = 0;  // nothing stays
  static_assert(S::kBlocks == 1 && !S::kPingPong);

  struct alignas(16) Scales {
    uint2 of[kStrips][kInt4BlockK / 32][32];
  };
  struct Operands {
    Slabs input;
    const uint8_t *codes, *scales;
    int64_t strip_code_bytes, strip_scale_bytes;
    int strips_per_matrix;  // of a stack
    int bits, group_shift;  // see PackedWeight
    int block_code_bytes, block_scale_bytes, prefetch_blocks;
    CUtensorMap map;
  };

  static __device__ void prefetch_maps(const Operands& operands, const Job&) { prefetch_tensormap(operands.map); }

  // Stale codes past the end of K decode to finite values, and meet zeros of a. Stale rows and columns are not stored.
  // The first lanes have the slabs of a, and the last ones each strip's codes and scales.
  struct Producer {
    const int place = 31 - threadIdx.x % 32, strip = place / 2;
    const bool has_scales = place % 2;
    const Operands& operands;
    BoxCursor input;
    int strips, block;
    const uint8_t* source;  // of the strip

    __device__ Producer(const Operands& operands, const Job&, bool to_pair, int rank)
        : operands(operands), input(operands.input, operands.map, threadIdx.x % 32, to_pair, rank) {}

    __device__ void start(const Tile& tile) {
      input.start(tile.col, block = tile.first_block, 0);
      strips = kStrips == 1 ? 1 : min(kStrips, ceil_div(max(int(tile.row_end - tile.row), 0), 64));
      const int64_t index = tile.batch * operands.strips_per_matrix + uint32_t(tile.row) / 64 + strip;
      source = has_scales ? operands.scales + index * operands.strip_scale_bytes
                          : operands.codes + index * operands.strip_code_bytes;
    }

    __device__ __forceinline__ void fill(const StageFill& to) {
      const int64_t skipped = int64_t{block} * operands.block_code_bytes;
      const int code_bytes = min(int64_t{operands.block_code_bytes}, operands.strip_code_bytes - skipped);
      const int64_t group = block++ * operands.input.block_k >> operands.group_shift;
      to.expect(strips * (code_bytes + operands.block_scale_bytes) + operands.input.bytes);
      if (strip < strips) {
        to.copy_bytes(has_scales ? to.scales + strip * sizeof(Scales::of[0]) : to.a + kSlabsBytes + strip * kStripBytes,
                      source + (has_scales ? group * PackedSizes::kGroupBytes : skipped),
                      has_scales ? operands.block_scale_bytes : code_bytes);
      }
      input.copy(!to.prefetch_only, to, to.a);
    }
  };

  // Decodes a batch of steps while the tensor cores work on the one before it. A step is 16 of K, and every run of
  // kSharedSteps lies in one group.
  template <typename T, int kBits, int kSharedSteps>
  static __device__ __forceinline__ void multiply_as(int group_shift, Consumer<Integer>& consumer, int blocks,
                                                     float (&acc)[S::kCols / 2]) {
    constexpr Input kInput = std::is_same_v<T, __half> ? Input::kFloat16 : Input::kBFloat16;
    constexpr int kSteps = block_k_for(kBits) / 16, kBatch = std::min(kSteps / 2, kSharedSteps > 2 ? 4 : 2);
    constexpr int kWordsPerStep = kBits / 4;
    const int thread = threadIdx.x % 128, strip = consumer.warpgroup();
    uint32_t previous = 0;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      const uint8_t* stage = consumer.wait_full();
      const uint4* codes = reinterpret_cast<const uint4*>(stage + kSlabsBytes + strip * kStripBytes) + thread;
      const auto& scales = consumer.shared.scales[consumer.stage].of[strip];
      const uint64_t b = smem_descriptor(shared_address(stage));
      alignas(16) uint32_t words[kSteps * kWordsPerStep];
      uint2 groups[kSteps / kSharedSteps];
#pragma unroll
      for (int i = 0; i < kSteps * kWordsPerStep / 4; ++i) reinterpret_cast<uint4*>(words)[i] = codes[i * 128];
#pragma unroll
      for (int i = 0; i < kSteps / kSharedSteps; ++i)
        groups[i] = scales[i * kSharedSteps * 16 >> group_shift][thread / 4];
#pragma unroll
      for (int first = 0; first < kSteps; first += kBatch) {
        uint32_t fragments[kBatch][4];
#pragma unroll
        for (int step = first; step < first + kBatch; ++step) {
          Decoder<T, kBits>(groups[step / kSharedSteps]).decode(fragments[step - first], &words[step * kWordsPerStep]);
        }
        wgmma_fence();
#pragma unroll
        for (int step = first; step < first + kBatch; ++step) {
          const uint64_t slab = b + step / 4 * kSlabBytes / 16;
          Wgmma<S::kCols>::template from_registers<kInput>(
              acc, fragments[step - first], slab + step % 4 * kDescriptorStep<false>, step > 0 || block > 0);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (first == 0 && block > 0) consumer.release(previous);
      }
      previous = consumer.stage;
      consumer.advance();
    }
    wgmma_wait<0>();
    consumer.release(previous);
  }

  static __device__ __forceinline__ void multiply(const Operands& operands, const Job& job, Consumer<Integer>& consumer,
                                                  const Tile& tile, typename S::Accumulators& acc) {
    const int blocks = tile.blocks;
    __builtin_assume(blocks > 0);
    const int shift = operands.group_shift;
    const auto run = [&](auto type) {
      using T = decltype(type);
      if (operands.bits == 8) return multiply_as<T, 8, 2>(shift, consumer, blocks, acc[0]);
      // Narrow int4 tiles are bound by decoding, a tenth of which is the loading of scales for short groups.
      if constexpr (S::kCols <= 64) {
        if (shift >= 7) return multiply_as<T, 4, 8>(shift, consumer, blocks, acc[0]);
      }
      multiply_as<T, 4, 2>(shift, consumer, blocks, acc[0]);
    };
    job.b.dtype == DType::kBFloat16 ? run(__nv_bfloat16{}) : run(__half{});
    pin(acc[0]);
  }

  // The job is swapped: a is its B operand.
  static Status launch(const Launch& launch, const Job& job, const Plan& plan, const PackedWeight& weight) {
    const PackedSizes sizes(weight.encoding, weight.group_size, job.k, job.a.count * job.a.extent);
    Params<Integer> params;
    Operands& operands = params.operands;
    operands.codes = weight.codes;
    operands.scales = weight.scales;
    operands.strips_per_matrix = sizes.strips / job.a.count;
    operands.strip_code_bytes = sizes.code_bytes / sizes.strips;
    operands.strip_scale_bytes = sizes.strip_scale_bytes;
    operands.bits = weight.encoding == Encoding::kInt4 ? 4 : 8;
    const int k = block_k_for(operands.bits);
    operands.group_shift = weight.group_shift();
    operands.block_code_bytes = k * 64 * operands.bits / 8;
    operands.block_scale_bytes = std::max(k >> operands.group_shift, 1) * PackedSizes::kGroupBytes;
    operands.prefetch_blocks = S::kConsumers == 1 ? 3 : 2;
    const OperandTile tile{S::kCols, k, plan.multicast, sizes.strips, /*may_be_stale=*/true};
    FUSEDOPS_TRY(encode_operand(operands.input, operands.map, job.b, job, tile));
    return launch_gemm(launch, job, plan, k, params);
  }
};

}  // namespace fusedops::hopper
