// Which tile a block computes.
#pragma once

#include "../common/divisor.cuh"
#include "target.h"

namespace fusedops::rocm {

struct TilePlace {
  int64_t down, across, layer;  // a layer is one split of one batch
};

// Gives each die a consecutive run of tiles, and walks bands of a few rows column by column, so that the tiles which
// share an L2 cache at any moment form a compact patch and share their operands.
struct TileOrder {
  static constexpr int kBandRows = 4;

  int64_t down, blocks;
  WideDivisor layer_tiles, band_tiles, last_band_rows;

  static TileOrder of(int64_t down, int64_t across, int64_t layers) {
    return {down, down * across * layers, WideDivisor::of(down * across), WideDivisor::of(kBandRows * across),
            WideDivisor::of((down - 1) % kBandRows + 1)};
  }

  __device__ __forceinline__ TilePlace place(int64_t block) const {
    const int64_t die = block % kDies, longer_runs = blocks % kDies;
    int64_t tile = die * (blocks / kDies) + (die < longer_runs ? die : longer_runs) + block / kDies;
    const int64_t layer = layer_tiles.take(tile), top = band_tiles.take(tile) * kBandRows;
    if (top + kBandRows <= down) return {top + tile % kBandRows, tile / kBandRows, layer};
    const int64_t across = last_band_rows.take(tile);
    return {top + tile, across, layer};
  }
};

}  // namespace fusedops::rocm
