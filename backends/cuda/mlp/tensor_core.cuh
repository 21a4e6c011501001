// Products of a tile with 16-bit weights in shared memory: by wgmma on Hopper, where the four warps of a warpgroup
// must take them together, and by mma.sync on every other card.
#pragma once

#include "../hopper/wgmma.cuh"
#include "tile.cuh"

namespace fusedops::mlp {

constexpr int kWarpgroupRows = 4 * kBlockRows;

// A product's columns come in whole numbers of this. A narrower wgmma would take as long.
constexpr int kProductCols = 32, kProductSpans = kProductCols / kSpan;

__host__ __device__ constexpr int padded_cols(int cols) {
  return unsigned(cols + kProductCols - 1) / kProductCols * kProductCols;
}

// Makes this thread's writes to the weights visible to the products that follow the next barrier.
__device__ __forceinline__ void publish_weights() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  hopper::fence_proxy_async();
#endif
}

// Calls step(k) for 0 <= k < count, and waits for the products that it starts on the first kUsed spans of `acc`. With a
// fence and a commit of its own, a step runs on into the next though a branch lies between them.
template <int kUsed, int kSpans, typename Step>
__device__ __forceinline__ void run_steps(Tile<float, kSpans>& acc, int count, Step step) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const auto pin = [&] { unrolled<kUsed>([&](int s) { hopper::pin(acc.spans[s].values); }); };
  pin();
  unrolled<kSpans>(count, [&](int k) { hopper::wgmma_fence(), step(k), hopper::wgmma_commit(); });
  hopper::wgmma_wait<0>();
  pin();
#else
  unrolled<kSpans>(count, step);
#endif
}

// d (+)= a @ b^T, for kUsed spans of d. The rows of b start an unswizzled `offset` into `weights`. With kTransposed its
// columns do, in blocks that lie `pitch` apart.
template <int kUsed, bool kTransposed, typename T>
__device__ __forceinline__ void product_step(Span<float>* d, const Span<T>& a, uint32_t weights, uint32_t offset,
                                             int pitch, bool adds = true) {
  constexpr int kTogether = std::min(kUsed, 4);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr auto kInput = std::is_same_v<T, __half> ? hopper::Input::kFloat16 : hopper::Input::kBFloat16;
  const uint64_t b = hopper::smem_descriptor(weights) + offset / 16;
  auto& values = *reinterpret_cast<float (*)[kTogether * kSpanValues]>(d);
  hopper::Wgmma<kTogether * kSpan>::template from_registers<kInput, kTransposed>(values, a.pairs, b, adds);
#else
  const uint32_t lane = lane_index(), byte = offset % kRowBytes, rows = weights + offset - byte;
  unrolled<kTogether>([&](int s) {
    const uint32_t place = kTransposed ? swizzled(lane % 16, 2 * s * kSpan + lane / 16 * 16)
                                       : swizzled(s * kSpan + lane % 8 + lane / 16 * 8, byte + lane / 8 % 2 * 16);
    uint32_t b[4];
    ldmatrix(b, &shared_at<char>(rows + place), kTransposed);
    if (!adds) d[s] = {};
    unrolled<2>([&](int j) { mma<T>(reinterpret_cast<float (&)[4]>(d[s][4 * j]), a.pairs, b[2 * j], b[2 * j + 1]); });
  });
#endif
  if constexpr (kUsed > kTogether) {
    kTransposed ? weights += pitch : offset += kTogether * kBlockBytes;
    product_step<kUsed - kTogether, kTransposed>(d + kTogether, a, weights, offset, pitch, adds);
  }
}

// The unswizzled offset of byte `byte` of the first row, in the copy of a panel with kUsed spans of rows.
template <int kUsed>
__device__ constexpr uint32_t offset_in_row(int byte) {
  return byte / kRowBytes * kUsed * kBlockBytes + byte % kRowBytes;
}

// A part of a weight matrix that is no wider than a tile either way, and a product's right operand. Its copy in shared
// memory is a column of blocks for each 128 bytes of a row, with zero rows up to padded_cols().
struct Panel {
  int n_spans, k_spans;  // of the product
  int offset, pitch;     // of the copy, and from one column of its blocks to the next
  int rows;              // of `weight`
  View weight;
};

template <typename T>
struct Product {
  static constexpr bool kCanTranspose = true;
  static constexpr int kScaleBytesPerRow = 0;

  template <int kSpans>
  __device__ static void prepare(const Panel&, uint32_t, int, uint32_t) {}

  // acc = a @ weight^T + addend(s), where acc itself stands for the addend if it `accumulates`. With kTransposed,
  // acc = a @ weight.
  template <bool kTransposed, int kSpans, typename Addend>
  __device__ __forceinline__ static void multiply(Tile<float, kSpans>& acc, const Tile<T, kSpans>& a,
                                                  const Panel& panel, uint32_t weights, uint32_t, Addend addend,
                                                  bool accumulates) {
    const int k_spans = panel.k_spans;
    with_count<kSpans, kProductSpans>(panel.n_spans, [&](auto count) {
      constexpr int kUsed = decltype(count)::value;
      if (!accumulates) unrolled<kUsed>([&](int s) { acc.spans[s] = addend(s); });
      run_steps<kUsed>(acc, k_spans, [&](int k) {
        const uint32_t offset = kTransposed ? k * kBlockBytes : offset_in_row<kUsed>(32 * k);
        product_step<kUsed, kTransposed>(acc.spans, a.spans[k], weights, offset, panel.pitch, !kTransposed || k > 0);
      });
    });
  }
};

}  // namespace fusedops::mlp
