// A warp's 16 rows of a matrix, in registers. They lie as the tensor cores leave a product's accumulators, which is
// also how they take its left operand: so a layer feeds the next without leaving the registers.
//
// Widths are known only at run time. A tile is cut into spans of 32 columns, and its code skips the spans not in use.
#pragma once

#include "../hopper/ptx.cuh"
#include "blocks.cuh"

namespace fusedops::mlp {

constexpr int kSpan = 32;

__host__ __device__ constexpr int spans_of(int cols) { return unsigned(cols + kSpan - 1) / kSpan; }

// A thread's 16 values of a span. Value i is in its row number row_of(i), and in column col_of(i).
template <typename T>
struct Span {
  uint32_t pairs[8];

  __device__ float operator[](int i) const {
    const uint16_t bits = pairs[i / 2] >> i % 2 * 16;
    return to_float(reinterpret_cast<const T&>(bits));
  }
};

template <>
struct Span<float> {
  float values[16];

  __device__ float operator[](int i) const { return values[i]; }
  __device__ float& operator[](int i) { return values[i]; }
};

__device__ constexpr int row_of(int i) { return i / 2 % 2; }
__device__ __forceinline__ int col_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

template <typename T, int kSpans>
struct Tile {
  Span<T> spans[kSpans];
};

// Calls body(i) for 0 <= i < min(count, kMost), unrolled. The count is positive.
template <int kMost, typename Body>
__device__ __forceinline__ void unrolled(int count, Body body) {
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    if (i > 0 && i >= count) break;
    body(i);
  }
}

template <int kCount, typename Body>
__device__ __forceinline__ void unrolled(Body body) {
  unrolled<kCount>(kCount, body);
}

template <typename T, typename Value>
__device__ __forceinline__ Span<T> rounded(const Span<Value>& span) {
  if constexpr (std::is_same_v<T, Value>) {
    return span;
  } else {
    Span<T> result;
    unrolled<8>([&](int i) { result.pairs[i] = pack<T>(span[2 * i], span[2 * i + 1]); });
    return result;
  }
}

__device__ __forceinline__ void add(Span<float>& sum, const Span<float>& other) {
  unrolled<16>([&](int i) { sum[i] += other[i]; });
}

// The value that a float32 vector in shared memory has for each of the thread's places in span `s`.
__device__ __forceinline__ Span<float> broadcast(uint32_t vector, int s) {
  Span<float> span;
  unrolled<4>([&](int j) {
    const float2 pair = shared_at<float2>(vector + 4 * (s * kSpan + col_of(4 * j)));
    span[4 * j] = span[4 * j + 2] = pair.x, span[4 * j + 1] = span[4 * j + 3] = pair.y;
  });
  return span;
}

// Zeroes the columns from `cols` to the end of their span. They meet zero weights in the next product, but an infinity
// would turn that into NaN.
template <typename T, int kSpans>
__device__ __forceinline__ void clear_padding(Tile<T, kSpans>& tile, int cols) {
  if (cols % kSpan == 0) return;
  const int kept = cols % kSpan - col_of(0);
  unrolled<kSpans>([&](int s) {
    if (s != cols / kSpan) return;
    if constexpr (sizeof(T) == 4) {
      unrolled<16>([&](int i) { tile.spans[s][i] = i / 4 * 8 + i % 2 < kept ? tile.spans[s][i] : 0.0f; });
    } else {
      unrolled<8>([&](int i) { tile.spans[s].pairs[i] &= __funnelshift_lc(~0u, 0, 16 * max(kept - i / 2 * 8, 0)); });
    }
    // Otherwise the branches are merged into one indexed access, which sends the tile to local memory.
    asm volatile("// span %0" ::"r"(s));
  });
}

// Which row of a block a float32 tile's row is. In this order, the rows that one access covers share no bank.
__device__ __forceinline__ uint32_t float_row(int row) {
  return lane_index() / 4 % 4 * 2 + lane_index() / 16 + 8 * row;
}

// Where a thread finds its part `j` of span `s`: 16 columns for ldmatrix, or two float32 values.
template <typename T>
__device__ __forceinline__ uint32_t place_in(uint32_t block, int s, int j) {
  if constexpr (sizeof(T) == 4) return moved(block + swizzled(float_row(0), 4 * col_of(0)), j % 2 * 8, j / 2 * 32);
  return moved(block + swizzled(lane_index() % 16, lane_index() / 16 * 16), 0, s % 2 * 64 + j * 32);
}

template <typename T>
constexpr int kSpansInBlock = kBlockCols<T> / kSpan;

// Span `s` of blocks that lie `pitch` apart.
template <typename T>
__device__ __forceinline__ Span<T> read_span(uint32_t blocks, int s, int pitch = kBlockBytes) {
  const uint32_t block = blocks + s / kSpansInBlock<T> * pitch;
  Span<T> span;
  if constexpr (sizeof(T) == 4) {
    unrolled<8>([&](int j) {
      const float2 pair = shared_at<float2>(place_in<T>(block, s, j));
      span[2 * j] = pair.x, span[2 * j + 1] = pair.y;
    });
  } else {
    unrolled<2>([&](int j) {
      uint32_t words[4];
      ldmatrix(words, &shared_at<char>(place_in<T>(block, s, j)), false);
      unrolled<4>([&](int i) { span.pairs[4 * j + i] = words[i]; });
    });
  }
  return span;
}

// Sets the first `spans` spans of a tile to make(s). Nothing reads the rest, but the compiler cannot tell: a float32
// tile gets zeros there, or its old values would hold registers that the product needs.
template <typename T, int kSpans, typename Make>
__device__ __forceinline__ void assign(Tile<T, kSpans>& tile, int spans, Make make) {
  if constexpr (sizeof(T) == 4) {
    unrolled<kSpans>([&](int s) { tile.spans[s] = s == 0 || s < spans ? make(s) : Span<T>{}; });
  } else {
    unrolled<kSpans>(spans, [&](int s) { tile.spans[s] = make(s); });
  }
}

template <typename T, int kSpans>
__device__ __forceinline__ void read_tile(Tile<T, kSpans>& tile, uint32_t blocks, int spans, int pitch = kBlockBytes) {
  assign(tile, spans, [&](int s) { return read_span<T>(blocks, s, pitch); });
}

// Sets a tile to the first `spans` spans of another, rounded.
template <typename T, int kSpans>
__device__ __forceinline__ void round_tile(Tile<T, kSpans>& tile, const Tile<float, kSpans>& source, int spans) {
  unrolled<kSpans>(sizeof(T) == 4 ? kSpans : spans, [&](int s) { tile.spans[s] = rounded<T>(source.spans[s]); });
}

template <typename T>
__device__ __forceinline__ void write_span(uint32_t block, int s, const Span<T>& span) {
  if constexpr (sizeof(T) == 4) {
    unrolled<8>([&](int j) { shared_at<float2>(place_in<T>(block, s, j)) = {span[2 * j], span[2 * j + 1]}; });
  } else {
#if __CUDA_ARCH__ >= 900
    unrolled<2>([&](int j) {
      const uint32_t* words = span.pairs + 4 * j;
      hopper::stmatrix(place_in<T>(block, s, j), words[0], words[1], words[2], words[3]);
    });
#else
    unrolled<8>([&](int j) {
      const uint32_t row = lane_index() / 4 + 8 * row_of(2 * j);
      shared_at<uint32_t>(block + swizzled(row, s % 2 * 64 + 2 * col_of(2 * j))) = span.pairs[j];
    });
#endif
  }
}

// Stores a tile to the columns from `first_col` on of a dense matrix, through the warp's block `staging`.
template <typename T, typename Value, int kSpans>
__device__ __forceinline__ void store_tile(const Tile<Value, kSpans>& tile, uint32_t staging, void* matrix, int cols,
                                           int first_col, Rows rows) {
  constexpr int kTogether = kSpans < kSpansInBlock<T> ? kSpans : kSpansInBlock<T>;
  unrolled<kSpans / kTogether>(blocks_of<T>(cols - first_col), [&](int b) {
    unrolled<kTogether>([&](int s) { write_span(staging, s, rounded<T>(tile.spans[b * kTogether + s])); });
    store_block(staging, static_cast<T*>(matrix), cols, first_col + b * kBlockCols<T>, rows);
  });
}

}  // namespace fusedops::mlp
