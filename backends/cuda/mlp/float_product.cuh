// A tile's product with float32 weights, on the float16 tensor cores.
//
// The split is that of split/parts.cuh, with one scale for each whole row of either operand. Both low parts are stored
// times 2^11, and the sum of their products is scaled back; that keeps 22 bits of every value down to 2^-28 of its
// row's largest. A row that the split may wrong carries a threshold, and the elements of the result that do not reach
// it are computed again by FFMA. No element depends on another row.
#pragma once

#include "../split/parts.cuh"
#include "tensor_core.cuh"

namespace fusedops::mlp {

using split::Scale;

constexpr float kLowGain = 0x1p11f;
// A value further under its row's largest loses up to 2^-35 once scaled.
constexpr int kSpread = 28;
// Over 128 terms of either operand, that is 2^-20 of a scaled result of this size.
constexpr float kLossyThreshold = 0x1p8f;

// The bits of the least and the greatest scale that a row may have.
struct ScaleRange {
  uint32_t least, greatest;
};
constexpr ScaleRange kInputScales{0, Scale::kOne + 127 * Scale::kBinade};
// A scaled result is multiplied by its weights' inverse gain first, and must stay a normal number.
constexpr ScaleRange kWeightScales{Scale::kOne - 76 * Scale::kBinade, Scale::kOne + 104 * Scale::kBinade};

struct RowScale {
  float gain, inverse;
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

// Finds the scales of the thread's two rows. Returns whether any row of the warp has a threshold, or any lane
// `is_wary`.
template <int kSpans>
__device__ __forceinline__ bool find_scales(RowScale (&scales)[2], const Tile<float, kSpans>& tile, int spans,
                                            ScaleRange range, bool is_wary = false) {
  // A multiplier that the compiler cannot see keeps the products off the pipe that the comparisons fill.
  const uint32_t two = 2 * gridDim.z;
  float largest[2] = {};
  split::Smallest<4> smallest[2];
  unrolled<kSpans>(spans, [&](int s) {
    unrolled<kSpanValues>([&](int i) {
      largest[row_of(i)] = fmaxf(largest[row_of(i)], fabsf(tile.spans[s][i]));
      smallest[row_of(i)].include(tile.spans[s][i], two);
    });
  });
  // The two rows' exponents travel in one word.
  const uint32_t both = reduce_over_row(__byte_perm(__float_as_uint(largest[0]), __float_as_uint(largest[1]), 0x7632),
                                        [](uint32_t a, uint32_t b) { return __vmaxu2(a, b); });
  Scale scale[2];
  bool is_power_of_two[2], is_unusual = is_wary;
  unrolled<2>([&](int r) {
    scale[r] = Scale::of(max(r == 0 ? both << 16 : both, range.least));
    scales[r] = {scale[r].gain(), __uint_as_float(scale[r].top - split::kScaledTop * Scale::kBinade), 0.0f};
    is_power_of_two[r] = (__float_as_uint(largest[r]) << 9 == 0) & (largest[r] != 0.0f);
    is_unusual |=
        is_power_of_two[r] | smallest[r].is_own_below(scale[r].binades_down(kSpread)) | (scale[r].top > range.greatest);
  });
  if (!__any_sync(kWholeWarp, is_unusual)) return false;

  // A lone power of two selects from the other operand, whose 24 bits must all come through.
  int nonzeros[2] = {};
  unrolled<kSpans>(
      spans, [&](int s) { unrolled<kSpanValues>([&](int i) { nonzeros[row_of(i)] += tile.spans[s][i] != 0.0f; }); });
  unrolled<2>([&](int r) {
    const bool selects = (sum_over_row(nonzeros[r]) == 1) & (sum_over_row(int{is_power_of_two[r]}) == 1);
    const bool loses = smallest[r].is_below(scale[r].binades_down(kSpread));
    scales[r].threshold = selects || scale[r].top > range.greatest ? INFINITY : loses ? kLossyThreshold : 0.0f;
  });
  return __any_sync(kWholeWarp, is_wary || scales[0].threshold + scales[1].threshold > 0.0f);
}

struct SplitSpan {
  Span<__half> high, low;
};

__device__ __forceinline__ SplitSpan split_span(const Span<float>& span, const RowScale (&scales)[2]) {
  SplitSpan parts;
  unrolled<kSpanPairs>([&](int j) {
    split::split_pair(span[2 * j], span[2 * j + 1], scales[row_of(2 * j)].gain, parts.high.pairs[j], parts.low.pairs[j],
                      kLowGain);
  });
  return parts;
}

// a @ weight^T by FFMA, for the elements that `wanted` names: bit 8 * s + i stands for spans[s][i]. Others may be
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
      unrolled<kSpanValues>([&](int e) {
        const int c = e % 2, i = e / 4 * 4 + e / 2 % 2;  // a column of the pair, and a value of the thread's first row
        const char* source = first + c * row_stride + cols_after_first(i) * col_stride;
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

// The weights are split where they lie: a span of a row becomes its 16 high parts and then its 16 low parts. A panel
// keeps a vector of its rows' inverse gains, and then one of their thresholds; `vectors` is for broadcast().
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
    read_tile(tile, blocks + place_of_thread<float>(), panel.k_spans, panel.pitch);
    RowScale scales[2];
    find_scales(scales, tile, panel.k_spans, kWeightScales);
    __syncwarp();
    if (col_of(0) == 0) {
      unrolled<2>([&](int r) {
        const uint32_t place = vectors + 4 * (first_row + row_in_block<float>(r));
        shared_at<float>(place) = scales[r].inverse, shared_at<float>(place + 4 * kSpans * kSpan) = scales[r].threshold;
      });
    }
    unrolled<kSpans>(panel.k_spans, [&](int s) {
      const SplitSpan parts = split_span(tile.spans[s], scales);
      const uint32_t first = blocks + s / 2 * panel.pitch + swizzled(row_in_block<float>(0), 2 * col_of(0));
      unrolled<kSpanPairs>([&](int j) {
        shared_at<uint32_t>(place_of_pair<__half>(first, 2 * s, j)) = parts.high.pairs[j];
        shared_at<uint32_t>(place_of_pair<__half>(first, 2 * s + 1, j)) = parts.low.pairs[j];
      });
    });
  }

  // acc = a @ weight^T + addend(s). The two may be one tile.
  template <bool, int kSpans, typename Addend>
  __device__ __forceinline__ static void multiply(Tile<float, kSpans>& acc, const Tile<float, kSpans>& a,
                                                  const Panel& panel, uint32_t weights, uint32_t vectors, Addend addend,
                                                  bool) {
    const int n_spans = panel.n_spans, k_spans = panel.k_spans;
    const uint32_t thresholds = vectors + 4 * kSpans * kSpan;
    const uint4 some = shared_at<uint4>(thresholds - 4 * col_of(0) + 16 * min(int(lane_index()), 4 * n_spans - 1));
    RowScale scales[2];
    const bool has_thresholds = find_scales(scales, a, k_spans, kInputScales, some.x | some.y | some.z | some.w);
    Tile<float, kSpans> unsplit;
    if (has_thresholds) unsplit = a;
    SplitSpan parts[kSpans];
    unrolled<kSpans>(k_spans, [&](int s) { parts[s] = split_span(a.spans[s], scales); });

    // The tensor cores truncate as they add, so the small products go first.
    with_count<kSpans, kProductSpans>(n_spans, [&](auto count) {
      constexpr int kUsed = decltype(count)::value;
      const auto step = [&](const Span<__half>& part, int k, bool meets_low, bool adds) {
        product_step<kUsed, false>(acc.spans, part, weights, offset_in_row<kUsed>(64 * k + 32 * meets_low), 0, adds);
      };
      unrolled<kUsed>([&](int s) { acc.spans[s] = {}; });
      run_steps<kUsed>(acc, k_spans,
                       [&](int k) { step(parts[k].low, k, false, k > 0), step(parts[k].high, k, true, true); });
      // In place: otherwise ptxas may move the accumulators, and then waits for each wgmma before it starts the next.
      unrolled<kUsed>([&](int s) {
        for (float& sum : acc.spans[s].values) asm volatile("mul.f32 %0, %0, %1;" : "+f"(sum) : "f"(1 / kLowGain));
      });
      run_steps<kUsed>(acc, k_spans, [&](int k) { step(parts[k].high, k, false, true); });
    });

    uint64_t redo = 0;
    if (has_thresholds) {
      unrolled<kSpans>(n_spans, [&](int s) {
        const Span<float> least = broadcast(thresholds, s);
        unrolled<kSpanValues>([&](int i) {
          if (fabsf(acc.spans[s][i]) >= fmaxf(scales[row_of(i)].threshold, least[i])) return;
          redo |= uint64_t{1} << (kSpanValues * s + i), acc.spans[s][i] = 0.0f;
        });
      });
    }
    unrolled<kSpans>(n_spans, [&](int s) {
      const Span<float> inverses = broadcast(vectors, s), sum = addend(s);
      Span<float>& span = acc.spans[s];
      unrolled<kSpanValues>([&](int i) { span[i] = fmaf(span[i] * inverses[i], scales[row_of(i)].inverse, sum[i]); });
    });
    if (!has_thresholds || !__any_sync(kWholeWarp, redo != 0)) return;

    Tile<float, kSpans> redone;
    const View& weight = panel.weight;
    multiply_by_ffma(redone.spans, redo, unsplit.spans, weight.data, weight.row_stride, weight.col_stride, panel.rows,
                     weight.cols);
    unrolled<kSpans>(n_spans, [&](int s) {
      const Span<float> span = redone.spans[s];
      unrolled<kSpanValues>([&](int i) { acc.spans[s][i] += redo >> (kSpanValues * s + i) & 1 ? span[i] : 0.0f; });
    });
  }
};

}  // namespace fusedops::mlp
