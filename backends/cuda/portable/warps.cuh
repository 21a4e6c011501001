// How the warps of a portable kernel share a tile, and how their sums meet.
#pragma once

#include "../kernel_table.h"
#include "../ptx.cuh"

namespace fusedops::portable {

constexpr int kThreads = 256;

// The warps form teams. Each team covers the whole tile with its share of K, which keeps small tiles busy.
template <int kIndex>
struct Warps {
  static constexpr int kRows = kKernels[kIndex].rows, kCols = kKernels[kIndex].cols, kTeams = kKernels[kIndex].teams;
  static constexpr int kTeamWarps = kThreads / 32 / kTeams;
  static constexpr int kWarpCols = kCols < 32 ? kCols : 32, kWarpRows = kRows * kCols / kWarpCols / kTeamWarps;
  static constexpr int kDown = kWarpRows / 16, kAcross = kWarpCols / 8;  // mma tiles of a warp

  template <typename Sum>
  using Sums = Sum[kDown][kAcross][4];
  using TeamSums = float[kTeams][kRows][kCols + 8];

  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int team() { return threadIdx.x / 32 / kTeamWarps; }
  static __device__ int row() { return threadIdx.x / 32 % kTeamWarps / (kCols / kWarpCols) * kWarpRows; }
  static __device__ int col() { return threadIdx.x / 32 % (kCols / kWarpCols) * kWarpCols; }

  template <typename Body>
  static __device__ __forceinline__ void for_each_mma(Body body) {
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) body(i / kAcross, i % kAcross);
  }

  template <typename Sum>
  static __device__ __forceinline__ void share(void* shared, const Sums<Sum>& sums) {
    auto& own = (*static_cast<TeamSums*>(shared))[team()];
    for_each_mma([&](int i, int j) {
#pragma unroll
      for (int e = 0; e < 4; e += 2) {
        float* pair = &own[row() + 16 * i + 4 * e + lane() / 4][col() + 8 * j + lane() % 4 * 2];
        *reinterpret_cast<float2*>(pair) = {float(sums[i][j][e]), float(sums[i][j][e + 1])};
      }
    });
  }

  // The totals of four columns in each of kCount / 4 rows.
  template <int kCount>
  static __device__ __forceinline__ void join(const void* shared, float (&v)[kCount], int row, int col) {
#pragma unroll
    for (int i = 0; i < kCount * kTeams; ++i) {
      const int team = i / kCount, value = i % kCount;
      const float* quad = &(*static_cast<const TeamSums*>(shared))[team][row + value / 4][col];
      const float4 part = *reinterpret_cast<const float4*>(quad);
      v[value] = (team ? v[value] : 0.0f) + (&part.x)[value % 4];
    }
  }
};

}  // namespace fusedops::portable
