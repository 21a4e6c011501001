// Which tile a thread block works on next. Every role in a block walks the same sequence.
#pragma once

#include <algorithm>

#include "../common/divisor.cuh"
#include "job.h"
#include "kernel_table.h"

namespace fusedops {

struct Tile {
  int64_t row, row_end, col, col_end;
  int batch;                // of A
  int b_batch;              // of B, bias and alpha: the batch or the group
  int out_batch;            // each slice of K is a batch of its own in the scratch output
  int first_block, blocks;  // of K, in pipeline stages
  int first_k;              // of block 0; not 0 only where groups lie along K
  int fixup_peers;          // stream-K: from this many clusters before ours, which have the earlier parts of K
  bool stores_partial;      // stream-K: a later cluster finishes the tile
  bool padding;             // rows that belong to no group, to be zeroed
};

// Prefetches of one cache line queue up behind each other, so of the tiles that share an operand only the first asks.
__device__ inline bool prefetches_a(const Job& job, const Tile& tile) {
  return tile.col == 0 && (tile.batch == 0 || job.a.count > 1);
}
__device__ inline bool prefetches_b(const Job& job, const Tile& tile) {
  return tile.row == 0 && (tile.batch == 0 || job.b.count > 1);
}

// A kernel's first read of each 64 bytes of its parameters is slow, so all that a usual tile needs comes first.
struct Schedule {
  uint32_t usual_units;  // the first of `units`, which belong to no group and are not streamed
  uint32_t stride;       // from a cluster's unit to its next
  uint32_t tile_rows, tile_cols;
  int multicast, split;
  int blocks_per_part, longer_parts;  // K is cut into slices * split parts; the first few take one block more
  uint32_t last_band;
  Divisor cluster, units_per_matrix, units_per_band, band_height, last_band_height, slices, col_tiles;
  uint32_t units;      // tiles, or pairs of them under multicast; an upper bound for grouped products
  uint32_t streamers;  // clusters that share out the K of the tiles after those
  Divisor group_unit, k_unit, blocks_per_tile;
  uint32_t blocks_per_streamer, longer_streamers;

  static Schedule of(const Job& job, const Plan& plan, int tile_rows, int tile_cols, int block_k) {
    if (job.b.up) tile_cols /= 2;
    // Where groups lie along the columns, `height` counts tiles along those, and `width` along the rows.
    const bool grouped = job.offsets && !job.groups_along_k, by_cols = grouped && job.swapped;
    const int group_unit = by_cols ? tile_cols : tile_rows;
    const int64_t height =
        grouped ? most_group_tiles(job, group_unit) : ceil_div(job.a.extent, tile_rows * plan.multicast);
    const int64_t width = by_cols ? ceil_div(job.a.extent, tile_rows) : ceil_div(job.b.extent, tile_cols);
    const int64_t band = std::min<int64_t>(plan.swizzle, height), last_band = (height - 1) / band;
    const int64_t blocks = ceil_div(job.k, block_k), parts = plan.slices * plan.split;
    Schedule s{};
    s.units = s.stride = height * width * job.batch * plan.slices;
    s.usual_units = job.offsets ? 0 : s.units;
    s.tile_rows = tile_rows, s.tile_cols = tile_cols;
    s.multicast = plan.multicast, s.split = plan.split;
    s.blocks_per_part = blocks / parts, s.longer_parts = blocks % parts;
    s.last_band = last_band;
    s.cluster = Divisor::of(plan.multicast * plan.split);
    s.units_per_matrix = Divisor::of(height * width), s.units_per_band = Divisor::of(band * width);
    s.band_height = Divisor::of(band), s.last_band_height = Divisor::of(height - last_band * band);
    s.slices = Divisor::of(plan.slices), s.col_tiles = Divisor::of(width);
    s.group_unit = Divisor::of(group_unit), s.k_unit = Divisor::of(block_k);
    return s;
  }

  // Takes the tiles of a last, partial wave of `clusters` off `units`, and shares their blocks of K out evenly.
  void stream(uint32_t clusters) {
    const uint32_t tiles = units % clusters, blocks = tiles * blocks_per_part;
    usual_units = units -= tiles;
    streamers = std::min({clusters, tiles * kMaxStreamParts, blocks});
    if (!streamers) return;
    blocks_per_streamer = blocks / streamers, longer_streamers = blocks % streamers;
    blocks_per_tile = Divisor::of(blocks_per_part);
  }

  __device__ uint32_t stream_start(uint32_t streamer) const {
    return streamer * blocks_per_streamer + min(streamer, longer_streamers);
  }
};

// Keeps the usual path in one piece: a jump to code that has not run yet costs about 50 cycles.
__device__ __forceinline__ bool rarely(bool condition) { return __builtin_expect(condition, false); }

class Scheduler {
 public:
  __device__ Scheduler(const Job& job, const Schedule& schedule) : job_(job), schedule_(schedule), rank_(blockIdx.x) {
    unit_ = schedule.cluster.take(rank_);
  }

  // This block's place in its cluster.
  __device__ int rank() const { return rank_; }

  // A grouped product's tiles come from global memory, so its kernel calls griddepcontrol_wait() first.
  __device__ __forceinline__ bool next(Tile& tile) {
    if (rarely(unit_ >= schedule_.usual_units)) {
      if (unit_ >= schedule_.units) return next_streamed(tile);
      if (job_.groups_along_k) {
        locate_along_k(tile);
      } else if (!locate_in_groups(tile)) {
        return false;
      }
    } else {
      locate(tile, unit_);
    }
    unit_ += schedule_.stride;
    return true;
  }

  // The block's first tile, if that is known without a look at global memory.
  __device__ __forceinline__ bool peek(Tile& tile) const {
    locate(tile, unit_);
    return unit_ < schedule_.usual_units;
  }

 private:
  // Bands of a few rows of tiles, each walked column by column and every other one backwards, keep the operands of
  // the tiles that run together in L2.
  __device__ __forceinline__ void locate(Tile& tile, uint32_t unit) const {
    const Schedule& s = schedule_;
    tile = {};
    uint32_t slice = tile.out_batch = s.units_per_matrix.take(unit);
    tile.batch = tile.b_batch = s.slices.take(slice);
    const uint32_t band = s.units_per_band.take(unit);
    const uint32_t in_band = s.band_height.quotient(unit), in_last_band = s.last_band_height.quotient(unit);
    uint32_t col = band == s.last_band ? in_last_band : in_band;
    uint32_t row = band * s.band_height.value + unit;
    row -= band == s.last_band ? in_last_band * s.last_band_height.value : in_band * s.band_height.value;
    if (band & s.band_height.value > 1) col = s.col_tiles.value - 1 - col;
    if (s.multicast > 1) row = 2 * row + rank_;
    tile.row = uint64_t{row} * s.tile_rows;
    tile.col = uint64_t{col} * s.tile_cols;
    tile.row_end = job_.a.extent, tile.col_end = job_.b.extent;
    take_part_of_k(tile, slice);
  }

  __device__ __forceinline__ void take_part_of_k(Tile& tile, int slice) const {
    const Schedule& s = schedule_;
    const int part = slice * s.split + (s.split > 1 ? rank_ : 0);
    tile.first_block = part * s.blocks_per_part + min(part, s.longer_parts);
    tile.blocks = s.blocks_per_part + (part < s.longer_parts);
  }

  // A streamer's blocks lie in one or two tiles. It takes the later first, since another streamer may wait for that.
  __device__ __forceinline__ bool next_streamed(Tile& tile) {
    const uint32_t streamer = schedule_.cluster.quotient(blockIdx.x);
    if (streamer >= schedule_.streamers) return false;
    const uint32_t start = schedule_.stream_start(streamer), end = schedule_.stream_start(streamer + 1) - streamed_;
    if (end == start) return false;
    const uint32_t index = schedule_.blocks_per_tile.quotient(end - 1);
    const uint32_t tile_start = index * schedule_.blocks_per_part, first = max(start, tile_start);
    locate(tile, schedule_.units + index);
    tile.first_block = first - tile_start;
    streamed_ += tile.blocks = end - first;
    tile.stores_partial = end != tile_start + schedule_.blocks_per_part;
    while (!tile.stores_partial && schedule_.stream_start(streamer - tile.fixup_peers) > tile_start) ++tile.fixup_peers;
    return true;
  }

  // A group's tiles are walked along the grouped axis first, so that those which run together share their weights.
  __device__ __forceinline__ bool locate_in_groups(Tile& tile) const {
    const Schedule& s = schedule_;
    const GroupSpan span = job_.spans[s.col_tiles.quotient(unit_)];
    if (span.group < 0) return false;
    const uint32_t height = s.group_unit.quotient(span.end - span.begin - 1) + 1;
    const uint32_t unit = unit_ - span.first_tile * s.col_tiles.value, across = height > 1 ? unit / height : unit;
    const uint32_t first = span.begin + (unit - across * height) * s.group_unit.value;
    if (job_.swapped) {
      tile = {int64_t{across} * s.tile_rows, job_.a.extent, first, span.end};
    } else {
      tile = {first, span.end, int64_t{across} * s.tile_cols, job_.b.extent};
    }
    tile.padding = span.group == job_.groups;
    tile.b_batch = tile.padding ? 0 : span.group;
    if (job_.swapped) tile.batch = tile.b_batch;
    take_part_of_k(tile, 0);
    return true;
  }

  // The tile's blocks end with its slice of its group. They start early, where encode_operand() has arranged for zeros.
  __device__ __forceinline__ void locate_along_k(Tile& tile) const {
    const Schedule& s = schedule_;
    locate(tile, unit_);
    const GroupSpan span = job_.spans[tile.batch];
    int longer_slices = span.end - span.begin;
    const int slice = tile.out_batch - tile.batch * s.slices.value, per_slice = s.slices.take(longer_slices);
    const int k = per_slice + (slice < longer_slices);
    tile.batch = tile.b_batch = span.begin + slice * per_slice + min(slice, longer_slices);
    tile.first_block = 0;
    tile.blocks = s.k_unit.quotient(max(k - 1, 0)) + 1;
    tile.first_k = k - tile.blocks * s.k_unit.value;
  }

  const Job& job_;
  const Schedule& schedule_;
  uint32_t rank_, unit_;
  uint32_t streamed_ = 0;  // blocks of K so far
};

}  // namespace fusedops
