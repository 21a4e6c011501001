// The kernels as plain data, and the choice among them. Host only.
#pragma once

#include <algorithm>

#include "lds_layout.h"

namespace fusedops::rocm {

struct TileShape {
  int rows, cols, threads;
  int waves_across;  // the other waves lie one below another
  int blocks_per_cu;
};

constexpr TileShape kTileShapes[] = {{32, 128, 256, 4, 3}, {128, 128, 256, 2, 2}, {256, 256, 512, 4, 1}};

// float32 keeps two sets of sums, for which the largest tile has no registers.
constexpr int tile_shape_count(int element_bytes) { return element_bytes == 4 ? 2 : 3; }

struct Plan {
  int tile_shape;
  int64_t down, across;  // tiles of one matrix
  int64_t splits;        // of k
  int64_t split_depth;   // values of k in each
};

constexpr Plan kLibraryPlan{};  // no split of ours

// Estimates each candidate's time in multiply-adds of one compute unit, and takes the least. The constants follow
// from MI300X's published rates; they have not been fitted to measurements.
inline Plan make_plan(int64_t batch, int64_t rows, int64_t cols, int64_t k, int element_bytes, int compute_units) {
  constexpr int64_t kMaxScratchBytes = 32 << 20;
  const double per_byte = element_bytes == 4 ? 8 : 64;  // multiply-adds in the time that a byte takes to arrive
  const double latency = 40000 * per_byte;              // of a dependent trip to memory, or a launch
  const int depth = kLineBytes / element_bytes;
  const int64_t k_tiles = std::max<int64_t>(ceil_div(k, depth), 1);
  const double sum_bytes = 4.0 * batch * rows * cols;

  Plan best{};
  double least = 0;
  for (int index = 0; index < tile_shape_count(element_bytes); ++index) {
    const TileShape& shape = kTileShapes[index];
    const int64_t down = ceil_div(rows, shape.rows), across = ceil_div(cols, shape.cols), tiles = batch * down * across;
    const double step = 1.0 * shape.rows * shape.cols * depth + (shape.rows + shape.cols) * kLineBytes * per_byte / 2;
    for (int64_t splits = 1; splits == 1 || (splits <= k_tiles && splits * sum_bytes <= kMaxScratchBytes);
         splits *= 2) {
      const int64_t split_tiles = ceil_div(k_tiles, splits), used = ceil_div(k_tiles, split_tiles);
      const int64_t blocks_each = ceil_div(tiles * used, compute_units);
      double time = split_tiles * std::max(blocks_each * step, ceil_div(blocks_each, shape.blocks_per_cu) * latency);
      if (used > 1) time += 4 * latency + 2 * used * sum_bytes * per_byte / compute_units;
      if (least == 0 || time < least) {
        least = time;
        best = {index, down, across, used, split_tiles * depth};
      }
    }
  }
  return best;
}

}  // namespace fusedops::rocm
