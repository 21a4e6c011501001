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
  Divisor layer_tiles, band_tiles, last_band_rows;

  static TileOrder of(int64_t down, int64_t across, int64_t layers) {
    return {down, down * across * layers, Divisor::of(down * across), Divisor::of(kBandRows * across),
            Divisor::of((down - 1) % kBandRows + 1)};
  }

  __device__ __forceinline__ TilePlace place(int64_t block) const {
    const int64_t die = block % kDies, longer_runs = blocks % kDies;
    int64_t layer = die * (blocks / kDies) + (die < longer_runs ? die : longer_runs) + block / kDies;
    int64_t band = layer_tiles.take(layer);
    int64_t in_band = band_tiles.take(band);
    const int64_t top = band * kBandRows;
    if (top + kBandRows <= down) return {top + in_band % kBandRows, in_band / kBandRows, layer};
    const int64_t row = last_band_rows.take(in_band);
    return {top + row, in_band, layer};
  }
};

}  // namespace fusedops::rocm
