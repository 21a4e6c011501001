// The part of a tile that four warps own, and where its lines lie in global memory.
//
// Each warp has 16 rows, in the tensor cores' layout: a thread's accumulator i is in row lane / 4 + i / 2 % 2 * 8 and
// column i / 4 * 8 + lane % 4 * 2 + i % 2.
#pragma once

#include "../../common/epilogue.cuh"
#include "../scheduler.cuh"
#include "parts.cuh"

namespace fusedops::split {

constexpr int kRegionRows = 64, kRegionThreads = 128;
constexpr int kScratchBytes = 8192;

// Meets at a named barrier, and tells whether `vote` holds in any of the four warps' threads.
__device__ inline bool any_in_region(int barrier, bool vote) {
  uint32_t result;
  asm volatile(
      "{\n.reg .pred vote, any;\nsetp.ne.u32 vote, %2, 0;\n"
      "bar.red.or.pred any, %1, 128, vote;\nselp.u32 %0, 1, 0, any;\n}"
      : "=r"(result)
      : "r"(barrier), "r"(uint32_t{vote})
      : "memory");
  return __any_sync(kWholeWarp, result);  // tells the compiler that branches on it keep the warp together
}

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

  __device__ void meet() const { asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory"); }

  __device__ bool any(bool vote) const { return any_in_region(barrier, vote); }
};

}  // namespace fusedops::split
