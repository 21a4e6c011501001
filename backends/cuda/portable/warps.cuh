// How the warps of a portable kernel share a tile, and how their accumulators meet.
#pragma once

#include "../kernel_table.h"
#include "../ptx.cuh"

namespace fusedops::portable {

constexpr int kThreads = 256;

// The warps form slices. Each slice covers the whole tile with its share of K, which keeps small tiles busy.
template <int kIndex>
struct Warps {
  static constexpr int kRows = kKernels[kIndex].rows, kCols = kKernels[kIndex].cols,
                       kKSlices = kKernels[kIndex].consumers;
  static constexpr int kSliceWarps = kThreads / 32 / kKSlices;
  static constexpr int kWarpCols = kCols < 32 ? kCols : 32, kWarpRows = kRows * kCols / kWarpCols / kSliceWarps;
  static constexpr int kDown = kWarpRows / 16, kAcross = kWarpCols / 8;  // mma tiles of a warp

  template <typename Accumulator>
  using Accumulators = Accumulator[kDown][kAcross][4];
  using SliceAccumulators = float[kKSlices][kRows][kCols + 8];

  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int k_slice() { return threadIdx.x / 32 / kSliceWarps; }
  static __device__ int row() { return threadIdx.x / 32 % kSliceWarps / (kCols / kWarpCols) * kWarpRows; }
  static __device__ int col() { return threadIdx.x / 32 % (kCols / kWarpCols) * kWarpCols; }

  template <typename Body>
  static __device__ __forceinline__ void for_each_mma(Body body) {
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) body(i / kAcross, i % kAcross);
  }

  template <typename Accumulator>
  static __device__ __forceinline__ void share(void* shared, const Accumulators<Accumulator>& acc) {
    auto& own = (*static_cast<SliceAccumulators*>(shared))[k_slice()];
    for_each_mma([&](int i, int j) {
#pragma unroll
      for (int e = 0; e < 4; e += 2) {
        float* pair = &own[row() + 16 * i + 4 * e + lane() / 4][col() + 8 * j + lane() % 4 * 2];
        *reinterpret_cast<float2*>(pair) = {float(acc[i][j][e]), float(acc[i][j][e + 1])};
      }
    });
  }

  // The totals of four columns in each of kCount / 4 rows.
  template <int kCount>
  static __device__ __forceinline__ void join(const void* shared, float (&v)[kCount], int row, int col) {
#pragma unroll
    for (int i = 0; i < kCount * kKSlices; ++i) {
      const int k_slice = i / kCount, value = i % kCount;
      const float* quad = &(*static_cast<const SliceAccumulators*>(shared))[k_slice][row + value / 4][col];
      const float4 part = *reinterpret_cast<const float4*>(quad);
      v[value] = (k_slice ? v[value] : 0.0f) + (&part.x)[value % 4];
    }
  }
};

}  // namespace fusedops::portable
