// The part of a tile that four warps own, and where its lines lie in global memory.
//
// Each warp has 16 rows, in the tensor cores' layout: a thread's accumulator i is in row lane / 4 + i / 2 % 2 * 8 and
// column i / 4 * 8 + lane % 4 * 2 + i % 2.
#pragma once

#include "../../common/epilogue.cuh"
#include "presplit.cuh"

namespace fusedops::split {

constexpr int kRegionRows = 64, kRegionThreads = 128;
constexpr int kScratchBytes = 8192;

// A row of A or a column of B, from the tile's first block on.
struct Line {
  const float* data;
  int64_t stride;
  bool exists;

  __device__ float load(int64_t k, bool wanted) const { return load_if(wanted, data + k * stride); }
};

template <int kCols>
struct Region {
  const Job& job;
  const Presplit& presplit;
  const Tile& tile;
  int first_row;     // in the tile
  int barrier;       // a named barrier of the four warps' own
  void* scratch[2];  // kScratchBytes of shared memory each, which the four warps may overwrite once they have met

  static __device__ int thread() { return threadIdx.x % kRegionThreads; }
  static __device__ int row_of(int i, int lane = threadIdx.x % 32) {
    return thread() / 32 * 16 + lane / 4 + i / 2 % 2 * 8;
  }
  static __device__ int col_of(int i, int lane = threadIdx.x % 32) { return i / 4 * 8 + lane % 4 * 2 + i % 2; }

  __device__ int64_t first_k() const { return int64_t{tile.first_block} * kBlockK; }
  __device__ int64_t k() const { return min(job.k - first_k(), int64_t{tile.blocks} * kBlockK); }

  __device__ Line row(int index) const {
    const int64_t row = tile.row + first_row + index;
    return {static_cast<const float*>(job.a.data) + offset_of(job.a, tile.batch, row, first_k()), job.a.col_stride,
            row < tile.row_end};
  }

  // A gated tile is half gate columns, then the same columns of the up matrix.
  __device__ Line col(int index) const {
    const bool up = job.b.up && index >= kCols / 2;
    const int64_t col = tile.col + index - (up ? kCols / 2 : 0);
    return {static_cast<const float*>(up ? job.b.up : job.b.data) + offset_of(job.b, tile.b_batch, col, first_k()),
            job.b.col_stride, col < job.b.extent};
  }

  __device__ const ColumnNote* notes(int block) const {
    const uint8_t* record = presplit.first_record<kCols>(tile, job.b.up) + block * presplit.record_bytes();
    return reinterpret_cast<const ColumnNote*>(record + 2 * kCols * 128);
  }

  __device__ void meet() const { named_barrier_sync(barrier, kRegionThreads); }

  __device__ bool any(bool vote) const { return barrier_any<kRegionThreads>(barrier, vote); }
};

}  // namespace fusedops::split
