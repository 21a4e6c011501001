// A tile's product with float32 weights, on the float16 tensor cores.
//
// Each row of either operand is scaled by a power of two and split as high + low / 2^11, and three products stand for
// one. The low part has a scale of its own because its products have accumulators of their own; that keeps 22 bits of
// every value down to 2^-28 of its row's largest. A row that the split may wrong carries a threshold, and the elements
// of the result that do not reach it are computed again by FFMA. No element depends on another row.
#pragma once

#include "tensor_core.cuh"

namespace fusedops::mlp {

constexpr float kLowScale = 0x1p11f;
// The exponents of a row's largest value once it is scaled, and of the smallest that then loses nothing.
constexpr int kTopExponent = 14, kBottomExponent = -14;
// A smaller one loses up to 2^-35. Over 128 terms of either operand, that is 2^-20 of a scaled result of this size.
constexpr float kLossyThreshold = 0x1p8f;
// A scaled result is multiplied by its weights' inverse scale first, and must stay a normal number.
constexpr int kWeightExponentLimit = 90, kInputExponentLimit = 126;

struct RowScale {
  float scale, inverse;
  float threshold;  // 0 for a row that splits well, and infinity for one whose results must all be computed again
};

template <typename Value, typename Operation>
__device__ __forceinline__ Value reduce_over_row(Value value, Operation operation) {
  value = operation(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return operation(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

template <typename Value>
__device__ __forceinline__ Value sum_over_row(Value value) {
  return reduce_over_row(value, [](Value a, Value b) { return a + b; });
}

// Orders the magnitudes of float32 values as unsigned numbers, with zero last.
__device__ __forceinline__ uint32_t nonzero_rank(uint32_t bits, uint32_t two = 2) { return two * bits - 1; }

// Finds the scales of the thread's two rows, and returns whether any row of the warp has a threshold.
template <int kExponentLimit, int kSpans>
__device__ __forceinline__ bool find_scales(RowScale (&scales)[2], const Tile<float, kSpans>& tile, int spans) {
  // A multiplier that the compiler cannot see keeps the ranks off the pipe that the comparisons fill.
  const uint32_t two = 2 * gridDim.z;
  float largest[2] = {};
  uint32_t smallest[2] = {nonzero_rank(0), nonzero_rank(0)};
  unrolled<kSpans>(spans, [&](int s) {
    unrolled<8>([&](int j) {
      const float first = tile.spans[s][2 * j], second = tile.spans[s][2 * j + 1];
      const int r = row_of(2 * j);
      largest[r] = fmaxf(largest[r], fmaxf(fabsf(first), fabsf(second)));
      smallest[r] =
          min(min(smallest[r], nonzero_rank(__float_as_uint(first), two)), nonzero_rank(__float_as_uint(second), two));
    });
  });
  bool is_lossy[2], is_huge[2], is_power_of_two[2], is_unusual = false;
  unrolled<2>([&](int r) {
    const uint32_t bits = __float_as_uint(reduce_over_row(largest[r], [](float a, float b) { return fmaxf(a, b); }));
    const int exponent = max(int(bits >> 23) - 127 - kTopExponent, -kExponentLimit);
    scales[r] = {__int_as_float((127 - exponent) << 23), __int_as_float((127 + exponent) << 23), 0.0f};
    is_lossy[r] = smallest[r] < nonzero_rank(max(127 + exponent + kBottomExponent, 1) << 23);
    is_huge[r] = exponent > min(kExponentLimit, 127 - kTopExponent);  // infinity too
    is_power_of_two[r] = (bits << 9 == 0) & (bits != 0);
    is_unusual |= is_lossy[r] | is_huge[r] | is_power_of_two[r];
  });
  if (!__any_sync(kWholeWarp, is_unusual)) return false;

  // A lone power of two selects from the other operand, whose 24 bits must all come through.
  int nonzeros[2] = {};
  unrolled<kSpans>(spans,
                   [&](int s) { unrolled<16>([&](int i) { nonzeros[row_of(i)] += tile.spans[s][i] != 0.0f; }); });
  unrolled<2>([&](int r) {
    const bool selects = (sum_over_row(nonzeros[r]) == 1) & is_power_of_two[r], loses = sum_over_row(int{is_lossy[r]});
    scales[r].threshold = selects || is_huge[r] ? INFINITY : loses ? kLossyThreshold : 0.0f;
  });
  return __any_sync(kWholeWarp, scales[0].threshold + scales[1].threshold > 0.0f);
}

struct SplitSpan {
  Span<__half> high, low;
};

__device__ __forceinline__ SplitSpan split(Span<float> span, const RowScale (&scales)[2]) {
  unrolled<16>([&](int i) { span[i] *= scales[row_of(i)].scale; });
  const Span<__half> high = rounded<__half>(span);
  unrolled<16>([&](int i) { span[i] = (span[i] - high[i]) * kLowScale; });
  return {high, rounded<__half>(span)};
}

// a @ weight^T by FFMA, for the elements that `wanted` names: bit 16 * s + i stands for spans[s][i]. Others may be
// written too. Both tiles are in local memory, and so take none of the usual path's registers.
__device__ __noinline__ inline void multiply_by_ffma(Span<float>* results, uint64_t wanted, const Span<float>* a,
                                                     const char* weight, int64_t row_stride, int64_t col_stride, int n,
                                                     int k) {
  for (int col = 0; col < n; col += 2) {
    const bool is_mine = col % 8 == col_of(0);
    if (!__any_sync(kWholeWarp, is_mine && (wanted >> col / 8 * 4 & 0xf) != 0)) continue;
    float sums[4] = {};
#pragma unroll 1
    for (int s = 0; s < spans_of(k); ++s) {
      const char* first = weight + col * row_stride + (s * kSpan + col_of(0)) * col_stride;
      unrolled<16>([&](int e) {
        const int c = e % 2, i = e / 4 * 4 + e / 2 % 2;  // a column of the pair, and a value of the thread's first row
        const char* source = first + c * row_stride + (i / 4 * 8 + i % 2) * col_stride;
        const float w = load_if(s * kSpan + col_of(i) < k && col + c < n, reinterpret_cast<const float*>(source));
        unrolled<2>([&](int r) { sums[2 * r + c] = fmaf(a[s][i + 2 * r], w, sums[2 * r + c]); });
      });
    }
    unrolled<4>([&](int i) {
      const float sum = sum_over_row(sums[i]);
      if (is_mine) results[col / kSpan][col % kSpan / 8 * 4 + i] = sum;
    });
  }
}

// The weights are split where they lie: a span of a row becomes its 32 high parts and then its 32 low parts. `vectors`
// is where a panel keeps its rows' inverse scales, and then their thresholds.
template <>
struct Product<float> {
  static constexpr bool kCanTranspose = false;
  static constexpr int kScaleBytesPerRow = 2 * sizeof(float);

  // Splits the rows from `first_row` on that this warp has loaded.
  template <int kSpans>
  __device__ __forceinline__ static void prepare(const Panel& panel, uint32_t weights, int first_row,
                                                 uint32_t vectors) {
    const uint32_t blocks = weights + first_row * kRowBytes;
    Tile<float, kSpans> tile;
    read_tile(tile, blocks, spans_of(panel.k), panel.pitch());
    RowScale scales[2];
    find_scales<kWeightExponentLimit>(scales, tile, spans_of(panel.k));
    __syncwarp();
    if (col_of(0) == 0) {
      unrolled<2>([&](int r) {
        shared_at<float>(vectors + 4 * (first_row + float_row(r))) = scales[r].inverse;
        shared_at<float>(vectors + 4 * (kSpans * kSpan + first_row + float_row(r))) = scales[r].threshold;
      });
    }
    unrolled<kSpans>(spans_of(panel.k), [&](int s) {
      const SplitSpan parts = split(tile.spans[s], scales);
      unrolled<8>([&](int j) {
        const uint32_t place =
            moved(blocks + s * panel.pitch() + swizzled(float_row(0), 2 * col_of(0)), j % 2 * 8, j / 2 * 16);
        shared_at<uint32_t>(place) = parts.high.pairs[j];
        shared_at<uint32_t>(place ^ kLowOffset) = parts.low.pairs[j];
      });
    });
  }

  // acc = a @ weight^T + addend(s).
  template <bool, int kSpans, typename Addend>
  __device__ __forceinline__ static void multiply(Tile<float, kSpans>& acc, const Tile<float, kSpans>& a,
                                                  const Panel& panel, uint32_t weights, uint32_t vectors,
                                                  Addend addend) {
    using Sums = Group<kSpans>;
    const int n_spans = spans_of(panel.n), k_spans = spans_of(panel.k), pitch = panel.pitch();
    const uint32_t thresholds = vectors + 4 * kSpans * kSpan;
    const float4 some = shared_at<float4>(thresholds + 16 * min(int(lane_index()), n_spans * kSpan / 4 - 1));
    RowScale scales[2];
    const bool has_thresholds = find_scales<kInputExponentLimit>(scales, a, k_spans) |
                                __any_sync(kWholeWarp, some.x + some.y + some.z + some.w > 0.0f);
    Tile<float, kSpans> unsplit;
    if (has_thresholds) unsplit = a;
    SplitSpan parts[kSpans];
    unrolled<kSpans>([&](int s) { parts[s] = s == 0 || s < k_spans ? split(a.spans[s], scales) : SplitSpan{}; });

    uint64_t redo = 0;
    unrolled<kSpans / Sums::kCount>([&](int g) {
      const int first = g * Sums::kCount;
      if (g > 0 && first >= n_spans) return unrolled<Sums::kCount>([&](int t) { acc.spans[first + t] = {}; });
      Sums large, small;
      multiply_parts(large, small, parts, k_spans, weights + first * kSpan * kRowBytes, pitch, n_spans - first);
      assign(reinterpret_cast<Tile<float, Sums::kCount>&>(acc.spans[first]), n_spans - first, [&](int t) {
        const int s = first + t;
        const Span<float> inverses = broadcast(vectors, s);
        Span<float> product, sum = addend(s);
        unrolled<16>(
            [&](int i) { product[i] = fmaf(small.values[16 * t + i], 1 / kLowScale, large.values[16 * t + i]); });
        if (has_thresholds) redo |= uint64_t{take_doubtful(product, scales, broadcast(thresholds, s))} << 16 * s;
        unrolled<16>([&](int i) { sum[i] = fmaf(product[i] * inverses[i], scales[row_of(i)].inverse, sum[i]); });
        return sum;
      });
    });
    if (!has_thresholds || !__any_sync(kWholeWarp, redo != 0)) return;

    Tile<float, kSpans> redone;
    const View& weight = panel.weight;
    multiply_by_ffma(redone.spans, redo, unsplit.spans, weight.data, weight.row_stride, weight.col_stride, panel.n,
                     panel.k);
    unrolled<kSpans>(n_spans, [&](int s) {
      const Span<float> span = redone.spans[s];
      unrolled<16>([&](int i) { acc.spans[s][i] += redo >> (16 * s + i) & 1 ? span[i] : 0.0f; });
    });
  }

 private:
  static constexpr int kLowOffset = kRowBytes / 2;

  // The tensor cores truncate as they add, so the small products are summed apart from the large.
  template <int kSpans>
  __device__ __forceinline__ static void multiply_parts(Group<kSpans>& large, Group<kSpans>& small,
                                                        const SplitSpan (&a)[kSpans], int k_spans, uint32_t weights,
                                                        int pitch, int n_spans) {
    large = {}, small = {};
    with_count<kSpans>(k_spans, [&](auto count) {
      start_products();
      unrolled<2 * decltype(count)::value>([&](int k) {
        const uint32_t high = k / 2 * pitch + k % 2 * 32;
        product_step<__half, false>(small, a[k / 2].low, k % 2, weights, high, n_spans, k > 0);
        product_step<__half, false>(large, a[k / 2].high, k % 2, weights, high, n_spans, k > 0);
        product_step<__half, false>(small, a[k / 2].high, k % 2, weights, high + kLowOffset, n_spans);
      });
      wait_for_products();
      hopper::pin(large.values), hopper::pin(small.values);
    });
  }

  // Zeroes the values that do not reach their threshold, and returns a bit for each of them.
  __device__ __forceinline__ static uint32_t take_doubtful(Span<float>& product, const RowScale (&scales)[2],
                                                           const Span<float>& thresholds) {
    uint32_t doubtful = 0;
    unrolled<16>([&](int i) {
      if (fabsf(product[i]) >= fmaxf(scales[row_of(i)].threshold, thresholds[i])) return;
      doubtful |= 1 << i, product[i] = 0.0f;
    });
    return doubtful;
  }
};

}  // namespace fusedops::mlp
