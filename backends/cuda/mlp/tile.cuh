// A warp's 16 rows of a matrix, in registers. They lie as the tensor cores leave a product's accumulators, which is
// also how they take its left operand: so a layer feeds the next without leaving the registers.
//
// Widths are known only at run time. A tile is cut into spans of 16 columns, and its code skips the spans not in use.
#pragma once

#include "blocks.cuh"

namespace fusedops::mlp {

constexpr int kSpan = 16, kSpanValues = kBlockRows * kSpan / 32, kSpanPairs = kSpanValues / 2;

__host__ __device__ constexpr int spans_of(int cols) { return unsigned(cols + kSpan - 1) / kSpan; }

// A thread's values of a span. Value i is in its row number row_of(i), and in column col_of(i).
template <typename T>
struct Span {
  uint32_t pairs[kSpanPairs];

  __device__ float operator[](int i) const {
    const uint16_t bits = pairs[i / 2] >> i % 2 * 16;
    return to_float(reinterpret_cast<const T&>(bits));
  }
};

template <>
struct Span<float> {
  float values[kSpanValues];

  __device__ float operator[](int i) const { return values[i]; }
  __device__ float& operator[](int i) { return values[i]; }
};

__device__ constexpr int row_of(int i) { return i / 2 % 2; }
__device__ constexpr int cols_after_first(int i) { return i / 4 * 8 + i % 2; }
__device__ __forceinline__ int col_of(int i) { return threadIdx.x % 4 * 2 + cols_after_first(i); }

// Which of the 16 rows is the thread's row number `r`. In float32's order, those that one access covers share no bank.
template <typename T>
__device__ __forceinline__ uint32_t row_in_block(int r) {
  return (sizeof(T) == 4 ? lane_index() / 4 % 4 * 2 + lane_index() / 16 : lane_index() / 4) + 8 * r;
}

template <typename T, int kSpans>
struct Tile {
  Span<T> spans[kSpans];
};

template <typename T, typename Value>
__device__ __forceinline__ Span<T> rounded(const Span<Value>& span) {
  if constexpr (std::is_same_v<T, Value>) {
    return span;
  } else {
    Span<T> result;
    unrolled<kSpanPairs>([&](int j) { result.pairs[j] = pack<T>(span[2 * j], span[2 * j + 1]); });
    return result;
  }
}

__device__ __forceinline__ void add(Span<float>& sum, const Span<float>& other) {
  unrolled<kSpanValues>([&](int i) { sum[i] += other[i]; });
}

// What a float32 vector in shared memory has for each of the thread's values of span `s`. `first` is the address of its
// element col_of(0).
__device__ __forceinline__ Span<float> broadcast(uint32_t first, int s) {
  Span<float> span;
  unrolled<2>([&](int j) {
    const float2 pair = shared_at<float2>(first + 4 * (s * kSpan + cols_after_first(4 * j)));
    span[4 * j] = span[4 * j + 2] = pair.x, span[4 * j + 1] = span[4 * j + 3] = pair.y;
  });
  return span;
}

// Zeroes the columns from `cols` to the end of their span. They meet zero weights in the next product, but an infinity
// would turn that into NaN.
template <typename T, int kSpans>
__device__ __forceinline__ void clear_padding(Tile<T, kSpans>& tile, uint32_t cols) {
  if (cols % kSpan == 0) return;
  const int kept = cols % kSpan - col_of(0);
  with_count<kSpans>(spans_of(cols), [&](auto count) {
    constexpr int s = decltype(count)::value - 1;
    Span<T>& span = tile.spans[s];
    if constexpr (sizeof(T) == 4) {
      unrolled<kSpanValues>([&](int i) { span[i] = cols_after_first(i) < kept ? span[i] : 0.0f; });
    } else {
      unrolled<kSpanPairs>([&](int j) { span.pairs[j] &= __funnelshift_lc(~0u, 0, 16 * max(kept - j / 2 * 8, 0)); });
    }
    // Otherwise the branches are merged into one indexed access, which sends the tile to local memory.
    asm volatile("// span %0" ::"n"(s));
  });
}

template <typename T>
constexpr int kSpansInBlock = kBlockCols<T> / kSpan;

// Where in a block a thread's share of the first span starts: a row for ldmatrix, or its first float32 value.
template <typename T>
__device__ __forceinline__ uint32_t place_of_thread() {
  return sizeof(T) == 4 ? swizzled(row_in_block<T>(0), 4 * col_of(0))
                        : swizzled(lane_index() % 16, lane_index() / 16 * 16);
}

// Where pair `j` of span `s` is in the block that holds that span, given the thread's `place` in it.
template <typename T>
__device__ __forceinline__ uint32_t place_of_pair(uint32_t place, int s, int j) {
  return moved(place, 8 * row_of(2 * j), (s % kSpansInBlock<T> * kSpan + cols_after_first(2 * j)) * sizeof(T));
}

// Span `s` of blocks that lie `pitch` apart. `place` is the thread's in the first.
template <typename T>
__device__ __forceinline__ Span<T> read_span(uint32_t place, int s, int pitch = kBlockBytes) {
  const auto address = [&](int j) { return place_of_pair<T>(place, s, j) + s / kSpansInBlock<T> * pitch; };
  Span<T> span;
  if constexpr (sizeof(T) == 4) {
    unrolled<kSpanPairs>([&](int j) {
      const float2 pair = shared_at<float2>(address(j));
      span[2 * j] = pair.x, span[2 * j + 1] = pair.y;
    });
  } else {
    ldmatrix(span.pairs, &shared_at<char>(address(0)), false);
  }
  return span;
}

template <typename T, int kSpans>
__device__ __forceinline__ void read_tile(Tile<T, kSpans>& tile, uint32_t place, int spans, int pitch = kBlockBytes) {
  unrolled<kSpans>(spans, [&](int s) { tile.spans[s] = read_span<T>(place, s, pitch); });
}

// Reads what load_flat() has copied.
template <typename T, int kSpans>
__device__ __forceinline__ void read_flat_tile(Tile<T, kSpans>& tile, uint32_t flat, int cols) {
  const uint32_t first = flat + (row_in_block<T>(0) * cols + col_of(0)) * sizeof(T);
  unrolled<kSpans>(spans_of(cols), [&](int s) {
    const auto address = [&](int i) {
      return first + (8 * row_of(i) * cols + s * kSpan + cols_after_first(i)) * sizeof(T);
    };
    if constexpr (sizeof(T) == 4) {
      unrolled<kSpanValues>([&](int i) { tile.spans[s][i] = shared_at<float>(address(i)); });
    } else {
      unrolled<kSpanPairs>([&](int j) {
        tile.spans[s].pairs[j] =
            __byte_perm(shared_at<uint16_t>(address(2 * j)), shared_at<uint16_t>(address(2 * j + 1)), 0x5410);
      });
    }
  });
  clear_padding(tile, cols);
}

// Writes span `s` to the block that holds it, where `place` is the thread's.
template <typename T>
__device__ __forceinline__ void write_span(uint32_t place, int s, const Span<T>& span) {
  if constexpr (sizeof(T) == 4) {
    unrolled<kSpanPairs>(
        [&](int j) { shared_at<float2>(place_of_pair<T>(place, s, j)) = {span[2 * j], span[2 * j + 1]}; });
  } else {
#if __CUDA_ARCH__ >= 900
    hopper::stmatrix(place_of_pair<T>(place, s, 0), span.pairs[0], span.pairs[1], span.pairs[2], span.pairs[3]);
#else
    const uint32_t first = place - place_of_thread<T>() + swizzled(row_in_block<T>(0), 2 * col_of(0));
    unrolled<kSpanPairs>([&](int j) { shared_at<uint32_t>(place_of_pair<T>(first, s, j)) = span.pairs[j]; });
#endif
  }
}

// Stores a span, straight from the registers, to a dense matrix that is no wider.
template <typename T>
__device__ __forceinline__ void store_span(const Span<T>& span, T* matrix, int cols, Rows rows) {
  T* first = matrix + rows.first * cols + (row_in_block<T>(0) * cols + col_of(0));
  unrolled<2>(ceil_div(cols, 8), [&](int half) {
    unrolled<4>([&](int e) {
      const int i = 4 * half + e;
      const bool exists = int(row_in_block<T>(row_of(i))) < rows.count && col_of(i) < cols;
      T* target = first + 8 * row_of(i) * cols + cols_after_first(i);
      if constexpr (sizeof(T) == 4) store_if(exists, target, span[i]);
      if constexpr (sizeof(T) == 2) store_bits_if(exists, target, uint16_t(span.pairs[i / 2] >> i % 2 * 16));
    });
  });
}

__host__ __device__ constexpr bool needs_staging(int cols) { return cols >= kSpan; }

// Stores a tile to the columns from `first_col` on of a dense matrix, through the warp's block `staging`.
template <typename T, typename Value, int kSpans>
__device__ __forceinline__ void store_tile(const Tile<Value, kSpans>& tile, uint32_t staging, void* matrix, int cols,
                                           int first_col, Rows rows) {
  if (!needs_staging(cols)) return store_span(rounded<T>(tile.spans[0]), static_cast<T*>(matrix), cols, rows);
  constexpr int kTogether = kSpans < kSpansInBlock<T> ? kSpans : kSpansInBlock<T>;
  unrolled<kSpans / kTogether>(blocks_of<T>(cols - first_col), [&](int b) {
    unrolled<kTogether>(
        [&](int s) { write_span(staging + place_of_thread<T>(), s, rounded<T>(tile.spans[b * kTogether + s])); });
    store_block(staging, static_cast<T*>(matrix), cols, first_col + b * kBlockCols<T>, rows);
  });
}

}  // namespace fusedops::mlp
