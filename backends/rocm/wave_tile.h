// A wave's part of the product: its sums, and how a pair of LDS tiles adds to them.
#pragma once

#include "matrix_core.h"

namespace fusedops::rocm {

template <typename T, int kRows, int kCols>
struct WaveTile {
  using Core = MatrixCore<T>;
  using Fragment = typename Core::Fragment;
  static constexpr int kDown = kRows / kFragment, kAcross = kCols / kFragment;
  static constexpr int kSteps = kLineChunks / Core::kStepChunks;

  Sums sums[kDown][kAcross] = {};

  // `row` and `col` are the wave's first lines in the two tiles.
  __device__ __forceinline__ void accumulate(const char* a, int row, const char* b, int col, int lane) {
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      lane = unhoisted(lane);
      Fragment rows[kDown];
#pragma unroll
      for (int i = 0; i < kDown; ++i) rows[i] = Core::read_rows(a, row + i * kFragment, step, lane);
      if constexpr (kFlushesSubnormals && sizeof(T) == 2) {
        accumulate_with_subnormals(rows, any_subnormal<kDown>(rows), b, col, step, lane);
      } else {
#pragma unroll
        for (int j = 0; j < kAcross; ++j) {
          const auto columns = Core::read_columns(b, col + j * kFragment, step, lane);
#pragma unroll
          for (int i = 0; i < kDown; ++i) Core::multiply(sums[i][j], rows[i], columns);
        }
      }
    }
  }

  __device__ __forceinline__ void move_into(WaveTile& total) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        total.sums[i][j] += sums[i][j];
        sums[i][j] = Sums{};
      }
    }
  }

 private:
  // Whether any lane of the wave holds a subnormal half.
  template <int kCount>
  __device__ __forceinline__ static bool any_subnormal(const Fragment* fragments) {
    using Bits = Lanes<uint16_t, 2>;
    constexpr uint16_t kSmallestNormal = std::is_same_v<T, __half> ? 0x400 : 0x80;
    Bits least = 0xffff;  // of the magnitudes less one, which sends zero to the top
#pragma unroll
    for (int i = 0; i < kCount * 4; ++i) {
      const uint32_t magnitudes = fragments[i / 4].chunks[0][i % 4] & 0x7fff7fffu;
      least = __builtin_elementwise_min(least, bits_as<Bits>(magnitudes) - Bits(1));
    }
    return __any(least[0] < kSmallestNormal - 1 || least[1] < kSmallestNormal - 1);
  }

  // Fragments that the half instruction would flush go through the slower float32 one instead. This recurses over the
  // columns' fragments: LLVM 19 finds the loop too long to unroll, and then keeps the sums in memory.
  template <int kColumn = 0>
  __device__ __forceinline__ void accumulate_with_subnormals(const Fragment (&rows)[kDown], bool in_rows, const char* b,
                                                             int col, int step, int lane) {
    const Fragment columns = Core::read_columns(b, col + kColumn * kFragment, step, lane);
    const bool widen = in_rows || any_subnormal<1>(&columns);
    if (widen) {
#pragma unroll
      for (int i = 0; i < kDown; ++i)
        Core::multiply_as_float(sums[i][kColumn], {{unhoisted(rows[i].chunks[0])}}, columns);
    }
    // As an `else`, this would get its own copy of the sums.
    if (!__builtin_amdgcn_readfirstlane(unhoisted<int>(widen))) {
#pragma unroll
      for (int i = 0; i < kDown; ++i) Core::multiply(sums[i][kColumn], rows[i], columns);
    }
    if constexpr (kColumn + 1 < kAcross) accumulate_with_subnormals<kColumn + 1>(rows, in_rows, b, col, step, lane);
  }
};

}  // namespace fusedops::rocm
