// Which tile a thread block works on next. Every role in a block walks the same sequence.
#pragma once

#include <algorithm>

#include "../common/divisor.cuh"
#include "job.h"
#include "kernel_table.h"

namespace fusedops {

struct Tile {
  int64_t row, row_end, col;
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

__host__ __device__ inline bool groups_along_rows(const Job& job) { return job.offsets && !job.groups_along_k; }

struct Schedule {
  uint32_t units;  // tiles, or pairs of them under multicast; an upper bound for grouped products
  int tile_rows, tile_cols, multicast, split;
  int blocks_per_part, longer_parts;  // K is cut into slices * split parts; the first few take one block more
  uint32_t last_band;
  Divisor cluster, units_per_matrix, units_per_band, band_height, last_band_height, slices, col_tiles, row_unit, k_unit;
  uint32_t streamers = 0, blocks_per_streamer = 0, longer_streamers = 0;
  Divisor blocks_per_tile = {};

  static Schedule of(const Job& job, const Plan& plan, int tile_rows, int tile_cols, int block_k) {
    if (job.b.up) tile_cols /= 2;
    const int64_t height =
        ceil_div(job.a.extent, tile_rows * plan.multicast) + (groups_along_rows(job) ? job.groups : 0);
    const int64_t width = ceil_div(job.b.extent, tile_cols);
    const int64_t band = std::min<int64_t>(plan.swizzle, height), last_band = (height - 1) / band;
    const int64_t blocks = ceil_div(job.k, block_k), parts = plan.slices * plan.split;
    return {static_cast<uint32_t>(height * width * job.batch * plan.slices),
            tile_rows,
            tile_cols,
            plan.multicast,
            plan.split,
            static_cast<int>(blocks / parts),
            static_cast<int>(blocks % parts),
            static_cast<uint32_t>(last_band),
            Divisor::of(plan.multicast * plan.split),
            Divisor::of(height * width),
            Divisor::of(band * width),
            Divisor::of(band),
            Divisor::of(height - last_band * band),
            Divisor::of(plan.slices),
            Divisor::of(width),
            Divisor::of(tile_rows),
            Divisor::of(block_k)};
  }

  // Takes the tiles of a last, partial wave of `clusters` off `units`, and shares their blocks of K out evenly.
  void stream(uint32_t clusters) {
    const uint32_t tiles = units % clusters, blocks = tiles * blocks_per_part;
    units -= tiles;
    streamers = std::min({clusters, tiles * kMaxStreamParts, blocks});
    if (!streamers) return;
    blocks_per_streamer = blocks / streamers, longer_streamers = blocks % streamers;
    blocks_per_tile = Divisor::of(blocks_per_part);
  }

  __device__ uint32_t stream_start(uint32_t streamer) const {
    return streamer * blocks_per_streamer + min(streamer, longer_streamers);
  }
};

// Keeps the usual path in one piece: a jump to code that has not run yet costs over a hundred cycles.
__device__ __forceinline__ bool rarely(bool condition) { return __builtin_expect(condition, false); }

class Scheduler {
 public:
  __device__ Scheduler(const Job& job, const Schedule& schedule) : job_(job), schedule_(schedule), rank_(blockIdx.x) {
    unit_ = schedule.cluster.take(rank_);
    if (unit_ < schedule.streamers) stream_end_ = schedule.stream_start(unit_ + 1);
  }

  // This block's place in its cluster.
  __device__ int rank() const { return rank_; }

  __device__ bool next(Tile& tile) {
    tile.fixup_peers = tile.stores_partial = tile.first_k = 0;
    if (rarely(unit_ >= schedule_.units)) return next_streamed(tile);
    uint32_t slice = 0;
    if (!rarely(groups_along_rows(job_))) {
      slice = locate_in_batch(tile, unit_);
    } else if (!locate_in_groups(tile)) {
      return false;
    }
    const int part = slice * schedule_.split + (schedule_.split > 1 ? rank_ : 0);
    tile.first_block = part * schedule_.blocks_per_part + min(part, schedule_.longer_parts);
    tile.blocks = schedule_.blocks_per_part + (part < schedule_.longer_parts);
    if (rarely(job_.groups_along_k)) limit_to_group(tile);
    unit_ += schedule_.cluster.quotient(gridDim.x);
    return true;
  }

 private:
  // A streamer's blocks lie in one or two tiles. It takes the later first, since another streamer may wait for that.
  __device__ bool next_streamed(Tile& tile) {
    if (!stream_end_) return false;
    const uint32_t streamer = schedule_.cluster.quotient(blockIdx.x), start = schedule_.stream_start(streamer);
    const uint32_t index = schedule_.blocks_per_tile.quotient(stream_end_ - 1);
    const uint32_t tile_start = index * schedule_.blocks_per_part, first = max(start, tile_start);
    locate_in_batch(tile, schedule_.units + index);
    tile.first_block = first - tile_start;
    tile.blocks = stream_end_ - first;
    tile.stores_partial = stream_end_ != tile_start + schedule_.blocks_per_part;
    while (!tile.stores_partial && schedule_.stream_start(streamer - tile.fixup_peers) > tile_start) ++tile.fixup_peers;
    stream_end_ = first > start ? first : 0;
    return true;
  }

  // Bands of a few rows of tiles, each walked column by column and every other one backwards, keep the operands of
  // the tiles that run together in L2. Returns the slice of K.
  __device__ uint32_t locate_in_batch(Tile& tile, uint32_t index) const {
    uint32_t slice = tile.out_batch = schedule_.units_per_matrix.take(index);
    tile.batch = tile.b_batch = schedule_.slices.take(slice);
    const uint32_t band = schedule_.units_per_band.take(index);
    uint32_t col = (band == schedule_.last_band ? schedule_.last_band_height : schedule_.band_height).take(index);
    if (band & 1 && schedule_.band_height.value > 1) col = schedule_.col_tiles.value - 1 - col;
    uint32_t row = band * schedule_.band_height.value + index;
    if (schedule_.multicast > 1) row = 2 * row + rank_;
    tile.row = int64_t{row} * schedule_.tile_rows;
    tile.row_end = job_.a.extent;
    tile.col = int64_t{col} * schedule_.tile_cols;
    tile.padding = false;
    return slice;
  }

  // Walks on through the offsets, which only the device knows. The rows after the last group form one more.
  __device__ bool locate_in_groups(Tile& tile) {
    const int rows = job_.a.extent;
    uint32_t height;
    while (true) {
      height = schedule_.row_unit.quotient(group_end_ - group_begin_ + schedule_.tile_rows - 1);
      if (unit_ - group_unit_ < height * schedule_.col_tiles.value) break;
      if (group_ == job_.groups) return false;
      group_unit_ += height * schedule_.col_tiles.value;
      enter_next_group(rows);
    }
    const uint32_t index = unit_ - group_unit_;
    tile.row = group_begin_ + index % height * schedule_.tile_rows;
    tile.row_end = group_end_;
    tile.col = int64_t{index / height} * schedule_.tile_cols;
    tile.batch = tile.out_batch = 0;
    tile.padding = group_ == job_.groups;
    tile.b_batch = tile.padding ? 0 : group_;
    return true;
  }

  // The tile's blocks end with its group. They start early, where encode_operand() has arranged for zeros.
  __device__ void limit_to_group(Tile& tile) {
    while (group_ < tile.batch) enter_next_group(job_.k);
    const int k = group_end_ - group_begin_;
    tile.batch = tile.b_batch = group_begin_;
    tile.blocks = schedule_.k_unit.quotient(max(k - 1, 0)) + 1;
    tile.first_k = k - tile.blocks * schedule_.k_unit.value;
  }

  __device__ void enter_next_group(int limit) {
    group_begin_ = group_end_;
    group_end_ = ++group_ < job_.groups ? min(max(job_.offsets[group_], group_begin_), limit) : limit;
  }

  const Job& job_;
  const Schedule& schedule_;
  uint32_t rank_, unit_;
  uint32_t stream_end_ = 0;  // of the blocks that are left to stream; 0 if none
  uint32_t group_unit_ = 0;
  int group_ = -1, group_begin_ = 0, group_end_ = 0;
};

}  // namespace fusedops
