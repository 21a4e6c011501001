// Products of a tile with 16-bit weights in shared memory: by wgmma on Hopper, where the four warps of a warpgroup
// must take them together, and by mma.sync on every other card.
#pragma once

#include "../hopper/wgmma.cuh"
#include "tile.cuh"

namespace fusedops::mlp {

// The accumulators of one instruction: up to 64 columns of a tile.
template <int kSpans>
struct Group {
  static constexpr int kCount = kSpans > 1 ? 2 : 1, kCols = kCount * kSpan;
  float values[16 * kCount];
};

// Makes this thread's writes to the weights visible to the products that follow the next barrier.
__device__ __forceinline__ void publish_weights() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  hopper::fence_proxy_async();
#endif
}

// Comes between the last change to a product's registers and its first step.
__device__ __forceinline__ void start_products() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  hopper::wgmma_fence();
#endif
}

__device__ __forceinline__ void wait_for_products() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  hopper::wgmma_commit();
  hopper::wgmma_wait<0>();
#endif
}

// d (+)= a @ b^T, over half `half` of the span a. The rows of b start an unswizzled `offset` into `weights`; with
// kTransposed, its columns do. Only the first `spans` spans of d are wanted.
template <typename T, bool kTransposed, int kSpans>
__device__ __forceinline__ void product_step(Group<kSpans>& d, const Span<T>& a, int half, uint32_t weights,
                                             uint32_t offset, int spans, bool adds = true) {
  const uint32_t words[4] = {a.pairs[4 * half], a.pairs[4 * half + 1], a.pairs[4 * half + 2], a.pairs[4 * half + 3]};
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr auto kInput = std::is_same_v<T, __half> ? hopper::Input::kFloat16 : hopper::Input::kBFloat16;
  const uint64_t first = hopper::smem_descriptor(weights), b = first >> 32 << 32 | (uint32_t(first) + offset / 16);
  hopper::Wgmma<Group<kSpans>::kCols>::template from_registers<kInput, kTransposed>(d.values, words, b, adds);
#else
  if (!adds) d = {};
  const uint32_t lane = lane_index(), byte = offset % kRowBytes, rows = weights + offset - byte;
  unrolled<Group<kSpans>::kCount>(spans, [&](int s) {
    unrolled<2>([&](int h) {
      const int col = s * kSpan + h * 16;
      const uint32_t place = kTransposed ? swizzled(lane % 16, 2 * col + lane / 16 * 16)
                                         : swizzled(col + lane % 8 + lane / 16 * 8, byte + lane / 8 % 2 * 16);
      uint32_t b[4];
      ldmatrix(b, &shared_at<char>(rows + place), kTransposed);
      unrolled<2>([&](int j) {
        mma<T>(reinterpret_cast<float (&)[4]>(d.values[col / 2 + 4 * j]), words, b[2 * j], b[2 * j + 1]);
      });
    });
  });
#endif
}

// Calls `body` with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, typename Body>
__device__ __forceinline__ void with_count(int count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>{});
}

// A part of a weight matrix that is no wider than a tile either way, and a product's right operand. Its copy in shared
// memory is a column of blocks for each 128 bytes of a row, with zero rows up to a whole span.
struct Panel {
  int n, k;    // of the product
  int offset;  // of the copy
  int rows;    // of `weight`
  View weight;

  __host__ __device__ int pitch() const { return spans_of(rows) * kSpan * kRowBytes; }
};

template <typename T>
struct Product {
  static constexpr bool kCanTranspose = true;
  static constexpr int kScaleBytesPerRow = 0;

  template <int kSpans>
  __device__ static void prepare(const Panel&, uint32_t, int, uint32_t) {}

  // acc = a @ weight^T + addend(s), or the same with a @ weight for kTransposed.
  template <bool kTransposed, int kSpans, typename Addend>
  __device__ __forceinline__ static void multiply(Tile<float, kSpans>& acc, const Tile<T, kSpans>& a,
                                                  const Panel& panel, uint32_t weights, uint32_t, Addend addend) {
    unrolled<kSpans>(spans_of(panel.n), [&](int s) { acc.spans[s] = addend(s); });
    accumulate<kTransposed>(acc, a, panel, weights);
  }

  // acc += a @ weight^T, or a @ weight with kTransposed.
  template <bool kTransposed, int kSpans>
  __device__ __forceinline__ static void accumulate(Tile<float, kSpans>& acc, const Tile<T, kSpans>& a,
                                                    const Panel& panel, uint32_t weights) {
    using Sums = Group<kSpans>;
    constexpr int kGroups = kSpans / Sums::kCount;
    auto& groups = reinterpret_cast<Sums(&)[kGroups]>(acc);
    const int pitch = panel.pitch(), n_spans = spans_of(panel.n);
    // ptxas overlaps the steps only where no branch comes between them.
    with_count<kGroups>(ceil_div(n_spans, Sums::kCount), [&](auto group_count) {
      with_count<kSpans>(spans_of(panel.k), [&](auto k_spans) {
        start_products();
        unrolled<2 * decltype(k_spans)::value>([&](int k) {
          unrolled<decltype(group_count)::value>([&](int g) {
            const uint32_t b =
                kTransposed ? g * pitch + k * 16 * kRowBytes : k / 4 * pitch + g * Sums::kCols * kRowBytes + k % 4 * 32;
            product_step<T, kTransposed>(groups[g], a.spans[k / 2], k % 2, weights, b, n_spans - g * Sums::kCount);
          });
        });
        wait_for_products();
        unrolled<decltype(group_count)::value>([&](int g) { hopper::pin(groups[g].values); });
      });
    });
  }
};

}  // namespace fusedops::mlp
