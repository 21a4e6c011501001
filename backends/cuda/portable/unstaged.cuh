// The portable mainloop for small problems, whose time is latency and instruction count: operands go from global
// memory straight into fragments, with no barrier in the loop. float32 is multiplied in float64, which at this size
// costs less than splitting and needs no look at the values.
#pragma once

#include "../../common/epilogue.cuh"
#include "../scheduler.cuh"
#include "warps.cuh"

namespace fusedops::portable {

template <typename T, int kIndex>
class Unstaged {
  using W = Warps<kIndex>;
  // In a step, each of a row's four lanes holds a run of 16 bytes. Any order of K serves if both operands share it.
  static constexpr int kRun = 16 / sizeof(T), kStepDepth = 4 * kRun, kDepth = kKernels[kIndex].depth / sizeof(T);
  static constexpr int kSteps = kDepth / kStepDepth / W::kTeams;
  static constexpr int kLeftRows = 2 * W::kDown, kRightRows = W::kAcross;
  using Run = uint32_t[4];

 public:
  static constexpr size_t kSharedBytes = 0;

  __device__ Unstaged(const Job& job, const Tile& tile, void* shared)
      : job_(job),
        shared_(shared),
        first_(int64_t{tile.first_block} * kDepth + W::team() * kSteps * kStepDepth),
        end_(min(job.depth, int64_t{tile.first_block + tile.blocks} * kDepth)) {
    // Rows past the edge repeat the last one; their sums are never stored.
    const int last_row = min(tile.row_end - tile.row, int64_t{W::kRows}) - 1;
    const int last_col = min(job.right.extent - tile.col, int64_t{W::kCols}) - 1;
    const int64_t depth = first_ + W::lane() % 4 * kRun;
    const T* left = static_cast<const T*>(job.left.data) + offset_of(job.left, tile.batch, tile.row, depth);
    const int64_t right = offset_of(job.right, tile.right_batch, tile.col, depth);
#pragma unroll
    for (int i = 0; i < kLeftRows; ++i) {
      left_[i] = left + uint32_t(min(W::row() + 8 * i + W::lane() / 4, last_row)) * job.left.row_stride;
    }
#pragma unroll
    for (int j = 0; j < kRightRows; ++j) {
      const bool up = job.right.up && W::col() + 8 * j >= W::kCols / 2;
      const uint32_t col = min(W::col() + 8 * j + W::lane() / 4 - (up ? W::kCols / 2 : 0), last_col);
      right_[j] = static_cast<const T*>(up ? job.right.up : job.right.data) + right + col * job.right.row_stride;
    }
  }

  // Leaves the teams' sums in shared memory.
  __device__ void multiply() {
    typename W::template Sums<std::conditional_t<sizeof(T) == 4, double, float>> sums = {};
#pragma unroll 1
    for (int64_t depth_left = end_ - first_; depth_left > 0; depth_left -= kDepth) {
      const int valid = min(depth_left, int64_t{kSteps * kStepDepth});
      Run a[kSteps][kLeftRows], b[kSteps][kRightRows];
      load(a, left_, job_.left, valid);
      load(b, right_, job_.right, valid);
#pragma unroll
      for (int half = 0; half < 2 * kSteps; ++half) {
        const int step = half / 2, word = half % 2 * 2;
        if (step > 0 && step * kStepDepth >= valid) break;
        W::for_each_mma([&](int i, int j) {
          const uint32_t *upper = a[step][2 * i] + word, *lower = a[step][2 * i + 1] + word, *col = b[step][j] + word;
          if constexpr (sizeof(T) == 2) {
            mma<T>(sums[i][j], {upper[0], lower[0], upper[1], lower[1]}, col[0], col[1]);
          } else {
            const auto wide = [](uint32_t bits) { return double{__uint_as_float(bits)}; };
            mma_float64(sums[i][j], {wide(upper[0]), wide(lower[0]), wide(upper[1]), wide(lower[1])},
                        {wide(col[0]), wide(col[1])});
          }
        });
      }
    }
    W::share(shared_, sums);
  }

 private:
  // Fetches this warp's steps of a block, of which `valid` depths exist, and moves `rows` on to the next block.
  template <int kCount>
  static __device__ __forceinline__ void load(Run (&runs)[kSteps][kCount], const T* (&rows)[kCount],
                                              const Operand& operand, int valid) {
    const bool vectors = operand.layout == Layout::kRow && valid % kRun == 0;
    valid -= W::lane() % 4 * kRun;
    if (vectors) {
#pragma unroll
      for (int i = 0; i < kSteps * kCount; ++i) {
        const int step = i / kCount;
        load_vector_if(step * kStepDepth < valid, runs[step][i % kCount], rows[i % kCount] + step * kStepDepth);
      }
    } else {
      T values[kSteps][kCount][kRun];
#pragma unroll
      for (int i = 0; i < kSteps * kRun; ++i) {
        const int depth = i / kRun * kStepDepth + i % kRun;
#pragma unroll
        for (int row = 0; row < kCount; ++row) {
          values[i / kRun][row][i % kRun] = load_if(depth < valid, rows[row] + depth * operand.col_stride);
        }
      }
      memcpy(runs, values, sizeof values);
    }
#pragma unroll
    for (const T*& row : rows) row += kDepth * operand.col_stride;
  }

  const Job& job_;
  void* const shared_;
  const int64_t first_, end_;  // of this warp's K
  const T *left_[kLeftRows], *right_[kRightRows];
};

}  // namespace fusedops::portable
