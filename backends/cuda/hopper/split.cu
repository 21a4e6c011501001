// The mainloop for float32 at full accuracy: each value is a pair of float16, and three products stand for one.
// The left operand is read as it lies and split in registers; the right one comes from presplit().
// Every 64 of K is scaled by itself and added to the float32 sums outside the tensor cores, which truncate.
// Blocks that cannot be split without loss are multiplied in float64. docs/numerics.md has the bounds.
#include "kernel.cuh"
#include "presplit.cuh"

namespace fusedops::hopper {
namespace {

// Left values keep 21 bits down to this many binades under their row's largest. Smaller ones get a second round.
constexpr int kLeftSpread = 18;

template <typename S>
struct Split {
  using Shape = S;
  struct alignas(16) Scales {
    float of_col[S::kCols];
  };
  struct Operands {
    OperandCopy left;
    Presplit right;
    int prefetch_blocks;
  };
  static constexpr int kLeftBytes = S::kRows * kSplitDepth * 4, kPlaneBytes = S::kCols * 128;
  static constexpr int kStageBytes = kLeftBytes + 2 * kPlaneBytes, kBytesPerFill = kStageBytes + sizeof(Scales);
  static constexpr int kSums = S::kCols / 2;
  static_assert(S::kBlocks == 1 && !S::kPingPong);

  static __device__ __forceinline__ void fill(const Operands& operands, const Job& job, const Tile& tile, int block,
                                              const StageFill& to) {
    copy_operand(to, 0, operands.left, operands.left.map, tile.row, block * kSplitDepth, tile.batch, false);
    if (to.prefetch_only) return;
    const int col_tile = static_cast<uint32_t>(tile.col) * (job.right.up ? 2 : 1) / S::kCols;
    const uint8_t* record = operands.right.record(tile.right_batch, col_tile, block);
    const bool to_pair = to.multicast > 1;
    const int first = to_pair ? to.rank * kPlaneBytes : 0;
    load_bytes(to.stage + kLeftBytes + first, record + first, to_pair ? kPlaneBytes : 2 * kPlaneBytes, to.barrier,
               to_pair);
    load_bytes(to.scales, record + 2 * kPlaneBytes, sizeof(Scales), to.barrier, false);
  }

  // A thread's share of a block of the left operand: x[r][2 * j + i] is row r * 8, slot 8 * j + 2 * (lane % 4) + i.
  using Share = float[2][16];

  static __device__ __forceinline__ void load_share(Share& x, const uint8_t* stage, int row, int quad, bool col_dense) {
    if (col_dense) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        x[i / 16][i % 16] = load_col_dense<kSplitDepth>(stage + i % 16 / 2 * 8 * 128, row + i / 16 * 8, 2 * quad + i % 2);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint8_t* slab = stage + i / 2 % 2 * S::kRows * 128 + i / 4 * 8 * 128;
        reinterpret_cast<float4*>(x[i / 4])[i % 4] =
            *reinterpret_cast<const float4*>(slab + swizzled(row, 32 * quad + i % 2 * 16));
      }
    }
  }

  // sums += x @ right, for x under 2^(top + 1).
  static __device__ __forceinline__ void add_split_product(float (&sums)[kSums], const Share& x, const int (&top)[2],
                                                           const uint8_t* stage, const Scales& scales, int quad) {
    using Product = Wgmma<S::kCols>;
    const uint64_t right_high = describe(shared_address(stage) + kLeftBytes), right_low = right_high + kPlaneBytes / 16;
    const float gain[2] = {power_of_two(kScaledTop - top[0]), power_of_two(kScaledTop - top[1])};
    float partial[kSums];
    uint32_t high[4][4], low[4][4], shrunk[4][4];
    // The small products go first, so that only four additions truncate at full size.
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &x[i % 2][4 * step + i / 2 * 2];
        const float first = pair[0] * gain[i % 2], second = pair[1] * gain[i % 2];
        high[step][i] = pack<__half>(first, second);
        const float2 kept = unpack_float16(high[step][i]);
        low[step][i] = pack<__half>(first - kept.x, second - kept.y);
        reinterpret_cast<__half2&>(shrunk[step][i]) =
            __hmul2(reinterpret_cast<const __half2&>(high[step][i]), __float2half2_rn(1 / kLowGain));
      }
      begin_products();
      Product::template from_registers<Input::kFloat16>(partial, low[step], right_high + step * kDepthStep<false>, step);
      Product::template from_registers<Input::kFloat16>(partial, shrunk[step], right_low + step * kDepthStep<false>, 1);
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      Product::template from_registers<Input::kFloat16>(partial, high[step], right_high + step * kDepthStep<false>, 1);
    }
    commit_products();
    await_products<0>();
    pin(partial);
    const float row_scale[2] = {power_of_two(top[0] - kScaledTop), power_of_two(top[1] - kScaledTop)};
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const float2 col_scale = *reinterpret_cast<const float2*>(&scales.of_col[i / 4 * 8 + 2 * quad]);
      sums[i] = fmaf(partial[i] * (i % 2 ? col_scale.y : col_scale.x), row_scale[i / 2 % 2], sums[i]);
    }
  }

  // Adds the current stage's product, or returns false, the whole team alike, if splitting would lose accuracy.
  static __device__ __forceinline__ bool try_split(Consumer<Split>& consumer, bool col_dense, float (&sums)[kSums]) {
    const int row = consumer.warp_row() + consumer.lane / 4, quad = consumer.lane % 4;
    const uint8_t* stage = consumer.await_stage();
    const Scales& scales = consumer.shared.scales[consumer.stage];
    alignas(16) Share x;
    load_share(x, stage, row, quad, col_dense);
    bool lossy = scales.of_col[threadIdx.x % S::kCols] == 0.0f, wide = false;
    int top[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Magnitudes magnitudes;
#pragma unroll
      for (int i = 0; i < 16; ++i) magnitudes.include(x[r][i]);
      magnitudes.share_largest<4>();
      top[r] = magnitudes.top_exponent();
      wide |= magnitudes.any_below(top[r] - kLeftSpread);
      lossy |= magnitudes.any_extreme() | magnitudes.any_below(top[r] - 2 * kLeftSpread - 1);
    }
    if (!any_in_team(consumer.team(), lossy | wide)) {
      add_split_product(sums, x, top, stage, scales, quad);
      return true;
    }
    if (any_in_team(consumer.team(), lossy)) return false;
    const float border[2] = {power_of_two(top[0] - kLeftSpread), power_of_two(top[1] - kLeftSpread)};
#pragma unroll 1
    for (int small = 0; small < 2; ++small) {
      load_share(x, stage, row, quad, col_dense);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if ((fabsf(x[i / 16][i % 16]) < border[i / 16]) != small) x[i / 16][i % 16] = 0.0f;
      }
      add_split_product(sums, x, top, stage, scales, quad);
      top[0] -= kLeftSpread + 1, top[1] -= kLeftSpread + 1;
    }
    return true;
  }

  static __device__ __forceinline__ void add_float64_product(Consumer<Split>& consumer, bool col_dense,
                                                             double (&sums)[kSums]) {
    const int row = consumer.warp_row() + consumer.lane / 4, col = consumer.lane / 4;
    const uint8_t* stage = consumer.await_stage();
    const float* scales = consumer.shared.scales[consumer.stage].of_col;
#pragma unroll 1
    for (int slot = consumer.lane % 4 * 2; slot < kSplitDepth; slot += 8) {
      double left[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int own_row = row + i % 2 * 8, depth = depth_in_slot(slot, col_dense) + i / 2;
        left[i] = col_dense ? load_col_dense<kSplitDepth>(stage, own_row, depth)
                            : *reinterpret_cast<const float*>(stage + depth / 32 * S::kRows * 128 +
                                                              swizzled(own_row, depth % 32 * 4));
      }
#pragma unroll
      for (int j = 0; j < S::kCols / 8; ++j) {
        const uint8_t* word = stage + kLeftBytes + j * 8 * 128 + swizzled(col, slot * 2);
        const uint32_t high = *reinterpret_cast<const uint32_t*>(word);
        const uint32_t low = *reinterpret_cast<const uint32_t*>(word + kPlaneBytes);
        const float scale = scales[j * 8 + col];
        const float2 highs = unpack_float16(high), lows = unpack_float16(low);
        const double right[2] = {
            scale == 0.0f ? __uint_as_float(__byte_perm(low, high, 0x5410)) : fmaf(lows.x, 1 / kLowGain, highs.x) * scale,
            scale == 0.0f ? __uint_as_float(__byte_perm(low, high, 0x7632)) : fmaf(lows.y, 1 / kLowGain, highs.y) * scale};
        mma_float64(&sums[4 * j], left, right);
      }
    }
  }

  static __device__ __forceinline__ void multiply(const Operands& operands, const Job&, Consumer<Split>& consumer,
                                                  int blocks, typename S::Sums& all_sums) {
    float(&sums)[kSums] = all_sums[0];
    const auto finish_block = [&] {
      __syncwarp();
      consumer.release(consumer.stage);
      consumer.advance();
      --blocks;
    };
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = 0.0f;
    // One lossy block may be chance. After a second, the rest of the tile stays in float64.
    bool seen_lossy = false;
#pragma unroll 1
    while (blocks > 0) {
      if (try_split(consumer, operands.left.col_dense, sums)) {
        finish_block();
        continue;
      }
      double exact[kSums];
#pragma unroll
      for (int i = 0; i < kSums; ++i) exact[i] = sums[i];
      do {
        add_float64_product(consumer, operands.left.col_dense, exact);
        finish_block();
      } while (seen_lossy && blocks > 0);
      seen_lossy = true;
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] = exact[i];
    }
  }
};

template <typename S>
Status launch_split(const Launch& launch, const Job& job, const Plan& plan) {
  Params<Split<S>> params;
  params.operands.prefetch_blocks = knob(1, S::kStages);
  FUSEDOPS_TRY(presplit(launch, job, S::kCols, params.operands.right));
  FUSEDOPS_TRY(encode_operand(params.operands.left, job.left, job, S::kRows, kSplitDepth, 1));
  return launch_gemm(launch, job, plan, kSplitDepth, params);
}

}  // namespace
}  // namespace fusedops::hopper

namespace fusedops {

Status launch_hopper_split(const Launch& launch, const Job& job, const Plan& plan) {
  return with_kernel<Family::kHopperSplit>(plan.kernel, [&](auto index) {
    return hopper::launch_split<hopper::ShapeOf<decltype(index)::value>>(launch, job, plan);
  });
}

}  // namespace fusedops
