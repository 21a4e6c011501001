// The matrix-core GEMM: a block computes one tile of the result, over one split of k.
#pragma once

#include "../common/launch.cuh"
#include "operand_loader.h"
#include "planner.h"
#include "tile_order.h"
#include "tile_writer.h"
#include "wave_tile.h"

namespace fusedops::rocm {

struct GemmArguments {
  Operand a, b[2];  // a gated product has two, and each gets half of a tile's columns
  int64_t k, split_depth;
  WideDivisor batches;
  TileOrder order;
  Destination destination;  // its batches are the order's layers
};

// How a block's waves share a tile.
template <typename T, int kShape>
struct BlockTile {
  static constexpr int kRows = kTileShapes[kShape].rows, kCols = kTileShapes[kShape].cols;
  static constexpr int kThreads = kTileShapes[kShape].threads;
  static constexpr int kWavesAcross = kTileShapes[kShape].waves_across;
  static constexpr int kWavesDown = kThreads / kWaveSize / kWavesAcross;
  static constexpr int kWaveRows = kRows / kWavesDown, kWaveCols = kCols / kWavesAcross;
  static constexpr int kStageBytes = (kRows + kCols) * kLineBytes;
  using Wave = WaveTile<T, kWaveRows, kWaveCols>;

  static_assert(kRows <= kCols && kCols * kThreadsPerLine == kThreads, "one round of loads must fill both tiles");
  static_assert(kWavesDown * kFragment * kCols * sizeof(float) <= kStageBytes, "the epilogue reuses a stage");

  __device__ __forceinline__ static int lane() { return threadIdx.x % kWaveSize; }
  __device__ __forceinline__ static int wave_down() { return threadIdx.x / kWaveSize / kWavesAcross; }
  __device__ __forceinline__ static int wave_col() { return threadIdx.x / kWaveSize % kWavesAcross * kWaveCols; }
};

// What each SIMD must have registers for, if a compute unit is to hold as many blocks as the planner assumes.
constexpr int waves_per_simd(const TileShape& shape) {
  return shape.blocks_per_cu * shape.threads / kWaveSize / kSimds;
}

template <typename T, int kShape>
__global__ __launch_bounds__(kTileShapes[kShape].threads,
                             waves_per_simd(kTileShapes[kShape])) void gemm_kernel(const GemmArguments arguments) {
  using Block = BlockTile<T, kShape>;
  constexpr int kDepth = kTileDepth<T>;
  // float32 sums are gathered in short runs, so that rounding errors do not grow with all of k.
  constexpr bool kTwoLevels = sizeof(T) == 4;
  constexpr int kRunTiles = 4;
  __shared__ __attribute__((aligned(16))) char lds[kLdsStages * Block::kStageBytes];

  if (block_index() >= arguments.order.blocks) return;
  const TilePlace place = arguments.order.place(block_index());
  const bool gated = arguments.destination.gated;
  const int64_t top = place.down * Block::kRows, left = place.across * (Block::kCols >> gated);
  int64_t batch = place.layer;
  const int64_t first_k = arguments.batches.take(batch) * arguments.split_depth;
  int64_t unread = arguments.k - first_k < arguments.split_depth ? arguments.k - first_k : arguments.split_depth;

  OperandLoader<T, Block::kRows> a(arguments.a, batch, top, first_k);
  const int is_up = __builtin_amdgcn_readfirstlane(gated && threadIdx.x >= Block::kThreads / 2);  // for a whole wave
  OperandLoader<T, Block::kCols> b(arguments.b[is_up], batch, left - is_up * Block::kCols / 2, first_k);
  const auto fetch = [&] {
    const int depth = unread < kDepth ? unread : kDepth;
    a.gather(depth), b.gather(depth);
    a.prefetch(depth), b.prefetch(depth);
    unread -= depth;
  };

  typename Block::Wave wave, total;
  fetch();
  for (uint32_t tile = 0;; ++tile) {
    char* a_tile = lds + tile % kLdsStages * Block::kStageBytes;
    char* b_tile = a_tile + Block::kRows * kLineBytes;
    a.deposit(a_tile);
    b.deposit(b_tile);
    __syncthreads();  // the tiles are complete

    const bool last = unread == 0;
    if (!last) fetch();  // in flight while the products run
    wave.accumulate(a_tile, Block::wave_down() * Block::kWaveRows, b_tile, Block::wave_col(), Block::lane());
    if (kTwoLevels && (last || tile % kRunTiles == kRunTiles - 1)) wave.move_into(total);
    if (last) break;
    if (kLdsStages == 1) __syncthreads();  // every wave is done with the tiles
  }
  write_tile<Block>(kTwoLevels ? total : wave, reinterpret_cast<float*>(lds), arguments.destination, place.layer, top,
                    left);
}

}  // namespace fusedops::rocm
