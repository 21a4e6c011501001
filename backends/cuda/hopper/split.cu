// The mainloop for float32 at full accuracy: each value is a pair of float16, and three products stand for one.
// A is read as it lies and split in registers; B comes from presplit().
// Every 64 of K is scaled by itself and added to the float32 accumulators outside the tensor cores, which truncate.
// Blocks that cannot be split without loss are multiplied in float64. docs/numerics.md has the bounds.
#include <cfloat>

#include "kernel.cuh"
#include "presplit.cuh"

namespace fusedops::hopper {
namespace {

// A's values keep 20 bits down to this many binades under their row's largest. Smaller ones get a second round.
constexpr int kASpread = 19;

template <typename S>
struct Split {
  using Shape = S;
  struct alignas(16) Scales {
    float of_col[S::kCols];
  };
  struct Operands {
    OperandCopy a;
    Presplit b;
    int prefetch_blocks;
  };
  static constexpr int kABytes = S::kRows * kSplitBlockK * 4, kPlaneBytes = S::kCols * 128;
  static constexpr int kBBytes = 2 * kPlaneBytes;
  // Taking turns at the tensor cores keeps one consumer splitting while the other multiplies.
  static constexpr bool kTakeTurns = S::kConsumers > 1;
  static constexpr int kAccumulators = S::kCols / 2;
  static_assert(S::kBlocks == 1 && !S::kPingPong);

  static __device__ void prefetch_maps(const Operands& operands, const Job& job) {
    if (is_aligned(job.a.layout)) prefetch_tensormap(operands.a.map);
  }

  // The first lanes have the slabs of A, and the last two a record's planes and its scales.
  struct Producer {
    static constexpr int kRecordBytes = kBBytes + sizeof(Scales);
    const int lane = threadIdx.x % 32;
    const Presplit& b;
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

  // Where a block of K lies in shared memory.
  struct Block {
    const uint8_t *a, *planes;
    const float* scales;
  };

  static __device__ Block wait_for_block(const Consumer<Split>& consumer, int index) {
    return {consumer.wait_full(), consumer.b(index), consumer.shared.scales[consumer.b_stage(index)].of_col};
  }

  // A thread's share of a block of A: x[r][2 * j + i] is row r * 8, slot 8 * j + 2 * (lane % 4) + i.
  struct Share {
    alignas(16) float x[2][16];
    int top[2];  // every x of a row is under 2^(top + 1)
  };

  template <bool kColDense>
  static __device__ __forceinline__ void load_share(Share& share, const Consumer<Split>& consumer,
                                                    const uint8_t* stage) {
    const int row = consumer.warp_row() + consumer.lane / 4, quad = consumer.lane % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < 16; i += kColDense ? 1 : 4) {
        if constexpr (kColDense) {
          share.x[r][i] = load_col_dense<kSplitBlockK>(stage + i / 2 * 8 * 128, row + 8 * r, 2 * quad + i % 2);
        } else {
          const uint8_t* slab = stage + (i / 8 * S::kRows + 8 * r) * 128;
          reinterpret_cast<float4&>(share.x[r][i]) =
              *reinterpret_cast<const float4*>(slab + swizzled(row, 32 * quad + i % 8 * 4));
        }
      }
    }
  }

  // Starts partial = share @ B, in the scaled units of both.
  // Returns the smallest magnitude among the high parts.
  static __device__ __forceinline__ float start_products(float (&partial)[kAccumulators], const Share& share,
                                                         const Block& block, Consumer<Split>& consumer, bool turns) {
    const auto product = [&](const uint32_t (&a)[4], int plane, int step, bool add) {
      const uint64_t b = smem_descriptor(shared_address(block.planes)) + plane * kPlaneBytes / 16;
      Wgmma<S::kCols>::template from_registers<Input::kFloat16>(partial, a, b + step * kDescriptorStep<false>, add);
    };
    uint32_t high[4][4], low[4][4], shrunk[4][4];
    // The small products go first, so that only four additions truncate at full size.
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &share.x[i % 2][4 * step + i / 2 * 2];
        const float gain = power_of_two(kScaledTop - share.top[i % 2]), first = pair[0] * gain, second = pair[1] * gain;
        high[step][i] = pack<__half>(first, second);
        const float2 kept = unpack_float16(high[step][i]);
        low[step][i] = pack<__half>(first - kept.x, second - kept.y);
        reinterpret_cast<__half2&>(shrunk[step][i]) =
            __hmul2(reinterpret_cast<const __half2&>(high[step][i]), __float2half2_rn(1 / kLowGain));
      }
      if (step == 0 && turns) consumer.wait_turn();
      wgmma_fence();
      product(low[step], 0, step, step > 0);
      product(shrunk[step], 1, step, true);
      if (S::kCols >= 64 && step < 3) end_basic_block(consumer.stage);
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if (step == 2 && turns) consumer.pass_turn();  // the other consumer takes about two products to wake
      product(high[step], 0, step, true);
    }
    wgmma_commit();
    __half2 least = __habs2(reinterpret_cast<const __half2&>(high[0][0]));
#pragma unroll
    for (int i = 1; i < 16; ++i) least = __hmin2(least, __habs2(reinterpret_cast<const __half2&>(high[i / 4][i % 4])));
    return __hmin(least.x, least.y);
  }

  static __device__ __forceinline__ void add_partial(float (&acc)[kAccumulators], float (&partial)[kAccumulators],
                                                     const Share& share, const Block& block) {
    const float* scales = block.scales + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) {
      const float2 of_cols = *reinterpret_cast<const float2*>(scales + i / 4 * 8);
      const float of_row = power_of_two(share.top[i / 2 % 2] - kScaledTop);
      acc[i] = fmaf(partial[i] * (i % 2 ? of_cols.y : of_cols.x), of_row, acc[i]);
    }
  }

  // Against an even record, a row with enough large values has a large product in every column, beside which the
  // errors of its small values do not count.
  static __device__ __forceinline__ void excuse_small_values(const Share& share, Magnitudes (&magnitudes)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float large = 0.0f;
#pragma unroll
      for (const float x : share.x[r]) large += fabsf(x) >= power_of_two(share.top[r] - kEvenSpread);
      large += __shfl_xor_sync(kWholeWarp, large, 1);
      large += __shfl_xor_sync(kWholeWarp, large, 2);
      if (large > kEvenExceptions) magnitudes[r].forget_smallest();
    }
  }

  // Adds the current stage's product, or returns false, the whole consumer alike, if splitting would lose accuracy.
  // It then sets `widespread` if that is due to more than a stray value.
  template <bool kColDense>
  static __device__ __forceinline__ bool try_split(Consumer<Split>& consumer, int index, float (&acc)[kAccumulators],
                                                   bool& widespread) {
    const Block block = wait_for_block(consumer, index);
    Share share;
    load_share<kColDense>(share, consumer, block.a);
    Magnitudes magnitudes[2];
#pragma unroll
    for (int i = 0; i < 32; ++i) magnitudes[i % 2].include_in_largest(share.x[i % 2][i / 2]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      magnitudes[r].share_largest<4>();
      share.top[r] = magnitudes[r].top_exponent();
    }
    // The products start at once, and the consumer makes sure that they were sound while they run.
    float partial[kAccumulators];
    const float least_high = start_products(partial, share, block, consumer, kTakeTurns);
    // Every instruction here is time taken from the tensor cores. Without zeros, the high parts tell enough.
    bool wide = false;
    if (__any_sync(kWholeWarp, !(least_high > power_of_two(kScaledTop - kASpread)) ||
                                   min(share.top[0], share.top[1]) - kASpread < kLeastSplitExponent)) {
      pin(share.x[0]), pin(share.x[1]);
#pragma unroll
      for (int i = 0; i < 32; ++i) magnitudes[i % 2].include_in_smallest(share.x[i % 2][i / 2]);
      const auto any_small = [&] {
        return magnitudes[0].any_below(share.top[0] - kASpread) | magnitudes[1].any_below(share.top[1] - kASpread);
      };
      if (__any_sync(kWholeWarp, any_small() & is_even(block.scales[0]))) excuse_small_values(share, magnitudes);
      wide = any_small();
    }
    const float* scales = block.scales;
    const float some_scale = scales[(consumer.warp * 32 + consumer.lane) % S::kCols];
    bool lossy = some_scale == 0.0f | magnitudes[0].any_extreme() | magnitudes[1].any_extreme();
    const float factor[2] = {scales[0] * power_of_two(share.top[0] - kScaledTop),
                             scales[0] * power_of_two(share.top[1] - kScaledTop)};
    const bool one_factor = some_scale == scales[0] & fminf(fabsf(factor[0]), fabsf(factor[1])) >= FLT_MIN;
    const bool unusual = any_in_warpgroup(consumer.warpgroup(), lossy | wide | !one_factor);
    wgmma_wait<0>();
    pin(partial);
    if (!unusual) {
#pragma unroll
      for (int i = 0; i < kAccumulators; ++i) acc[i] = fmaf(partial[i], factor[i / 2 % 2], acc[i]);
      return true;
    }
    if (!any_in_warpgroup(consumer.warpgroup(), lossy | wide)) {
      add_partial(acc, partial, share, block);
      return true;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) lossy |= magnitudes[r].any_below(share.top[r] - 2 * kASpread - 1);
    if (any_in_warpgroup(consumer.warpgroup(), lossy)) {
      widespread |= any_in_warpgroup(consumer.warpgroup(), __popc(__ballot_sync(kWholeWarp, lossy)) > 4);
      return false;
    }
    // One round for the large values, and one for the small.
#pragma unroll 1
    for (int small = 0; small < 2; ++small) {
      load_share<kColDense>(share, consumer, block.a);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float border = power_of_two(share.top[r] - kASpread);
#pragma unroll
        for (float& x : share.x[r]) x = (fabsf(x) < border) == small ? x : 0.0f;
        if (small) share.top[r] -= kASpread + 1;
      }
      start_products(partial, share, block, consumer, false);
      wgmma_wait<0>();
      pin(partial);
      add_partial(acc, partial, share, block);
    }
    return true;
  }

  static __device__ __forceinline__ void add_float64_product(Consumer<Split>& consumer, int index, bool col_dense,
                                                             double (&acc)[kAccumulators]) {
    const int row = consumer.warp_row() + consumer.lane / 4, col = consumer.lane / 4;
    const auto [stage, planes, scales] = wait_for_block(consumer, index);
#pragma unroll 1
    for (int first_slot = 0; first_slot < kSplitBlockK; first_slot += 8) {
      const int slot = first_slot + consumer.lane % 4 * 2;
      double a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int own_row = row + i % 2 * 8, k = k_in_slot(slot, col_dense) + i / 2;
        a[i] =
            col_dense ? load_col_dense<kSplitBlockK>(stage, own_row, k) : load_row_dense<S::kRows>(stage, own_row, k);
      }
#pragma unroll
      for (int j = 0; j < S::kCols / 8; ++j) {
        const uint8_t* word = planes + j * 8 * 128 + swizzled(col, slot * 2);
        const uint32_t high = *reinterpret_cast<const uint32_t*>(word);
        const uint32_t low = *reinterpret_cast<const uint32_t*>(word + kPlaneBytes);
        const float scale = scales[j * 8 + col];
        const float2 highs = unpack_float16(high), lows = unpack_float16(low);
        const double b[2] = {scale == 0.0f ? __uint_as_float(__byte_perm(low, high, 0x5410))
                                           : fmaf(lows.x, 1 / kLowGain, highs.x) * scale,
                             scale == 0.0f ? __uint_as_float(__byte_perm(low, high, 0x7632))
                                           : fmaf(lows.y, 1 / kLowGain, highs.y) * scale};
        mma_float64(&acc[4 * j], a, b);
      }
    }
  }

  static __device__ __forceinline__ void multiply(const Operands& operands, const Job&, Consumer<Split>& consumer,
                                                  const Tile& tile, typename S::Accumulators& all_acc) {
    const int blocks = tile.blocks;
    float (&acc)[kAccumulators] = all_acc[0];
    int index = 0;
    const auto finish_block = [&] {
      consumer.release(consumer.stage);
      consumer.advance();
      ++index;
    };
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) acc[i] = 0.0f;
    // A stray value costs one block. After a second, or a sum near the ends of float32, the tile stays in float64.
#pragma unroll 1
    for (bool stay = false;; stay = true) {
      if (operands.a.col_dense) {
        while (index < blocks && try_split<true>(consumer, index, acc, stay)) finish_block();
      } else {
        while (index < blocks && try_split<false>(consumer, index, acc, stay)) finish_block();
      }
      if (index == blocks) return;
      double exact[kAccumulators];
#pragma unroll
      for (int i = 0; i < kAccumulators; ++i) exact[i] = acc[i];
      while (true) {
        add_float64_product(consumer, index, operands.a.col_dense, exact);
        finish_block();
        if (index == blocks) break;
        if (!stay) {
          bool near_ends = false;
#pragma unroll
          for (const double sum : exact) near_ends |= fabs(sum) > 0x1p110 | (sum != 0 & fabs(sum) < 0x1p-120);
          stay = any_in_warpgroup(consumer.warpgroup(), near_ends);
          if (!stay) break;
        }
        if (kTakeTurns) consumer.wait_turn(), consumer.pass_turn();  // the other consumer may still be splitting
      }
#pragma unroll
      for (int i = 0; i < kAccumulators; ++i) acc[i] = exact[i];
    }
  }
};

template <typename S>
Status launch_split(const Launch& launch, const Job& job, const Plan& plan) {
  Params<Split<S>> params;
  params.operands.prefetch_blocks = 1;  // more would hold up the presplit pass
  FUSEDOPS_TRY(presplit(launch, job, S::kCols, params.operands.b));
  // Stale rows would have a say in how their neighbours are multiplied.
  const OperandTile a{S::kRows, kSplitBlockK, 1, params.operands.b.col_tiles, /*may_be_stale=*/false};
  FUSEDOPS_TRY(encode_operand(params.operands.a, job.a, job, a));
  return launch_gemm(launch, job, plan, kSplitBlockK, params);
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
