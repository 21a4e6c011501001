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
  static constexpr int kRun = 16 / sizeof(T), kStepK = 4 * kRun, kBlockK = kKernels[kIndex].k_bytes / sizeof(T);
  static constexpr int kSteps = kBlockK / kStepK / W::kKSlices;
  static constexpr int kARows = 2 * W::kDown, kBRows = W::kAcross;
  using Run = uint32_t[4];

 public:
  static constexpr size_t kSharedBytes = 0;

  __device__ Unstaged(const Job& job, const Tile& tile, void* shared)
      : job_(job),
        shared_(shared),
        first_(int64_t{tile.first_block} * kBlockK + W::k_slice() * kSteps * kStepK),
        end_(min(job.k, int64_t{tile.first_block + tile.blocks} * kBlockK)) {
    // Rows past the edge repeat the last one; their accumulators are never stored.
    const int last_row = min(tile.row_end - tile.row, int64_t{W::kRows}) - 1;
    const int last_col = min(job.b.extent - tile.col, int64_t{W::kCols}) - 1;
    const int64_t k = first_ + W::lane() % 4 * kRun;
    const T* a = static_cast<const T*>(job.a.data) + offset_of(job.a, tile.batch, tile.row, k);
    const int64_t b = offset_of(job.b, tile.b_batch, tile.col, k);
#pragma unroll
    for (int i = 0; i < kARows; ++i) {
      a_[i] = a + uint32_t(min(W::row() + 8 * i + W::lane() / 4, last_row)) * job.a.row_stride;
    }
#pragma unroll
    for (int j = 0; j < kBRows; ++j) {
      const bool up = job.b.up && W::col() + 8 * j >= W::kCols / 2;
      const uint32_t col = min(W::col() + 8 * j + W::lane() / 4 - (up ? W::kCols / 2 : 0), last_col);
      b_[j] = static_cast<const T*>(up ? job.b.up : job.b.data) + b + col * job.b.row_stride;
    }
  }

  // Leaves the slices' accumulators in shared memory.
  __device__ void multiply() {
    typename W::template Accumulators<std::conditional_t<sizeof(T) == 4, double, float>> acc = {};
#pragma unroll 1
    for (int64_t k_remaining = end_ - first_; k_remaining > 0; k_remaining -= kBlockK) {
      const int valid = min(k_remaining, int64_t{kSteps * kStepK});
      Run a[kSteps][kARows], b[kSteps][kBRows];
      load(a, a_, job_.a, valid);
      load(b, b_, job_.b, valid);
#pragma unroll
      for (int half = 0; half < 2 * kSteps; ++half) {
        const int step = half / 2, word = half % 2 * 2;
        if (step > 0 && step * kStepK >= valid) break;
        W::for_each_mma([&](int i, int j) {
          const uint32_t *upper = a[step][2 * i] + word, *lower = a[step][2 * i + 1] + word, *col = b[step][j] + word;
          if constexpr (sizeof(T) == 2) {
            mma<T>(acc[i][j], {upper[0], lower[0], upper[1], lower[1]}, col[0], col[1]);
          } else {
            const auto wide = [](uint32_t bits) { return double{__uint_as_float(bits)}; };
            mma_float64(acc[i][j], {wide(upper[0]), wide(lower[0]), wide(upper[1]), wide(lower[1])},
                        {wide(col[0]), wide(col[1])});
          }
        });
      }
    }
    W::share(shared_, acc);
  }

 private:
  // Fetches this warp's steps of a block, of which `valid` values of K exist, and moves `rows` on to the next block.
  template <int kCount>
  static __device__ __forceinline__ void load(Run (&runs)[kSteps][kCount], const T* (&rows)[kCount],
                                              const Operand& operand, int valid) {
    const bool vectors = operand.layout == Layout::kRow && valid % kRun == 0;
    valid -= W::lane() % 4 * kRun;
    if (vectors) {
#pragma unroll
      for (int i = 0; i < kSteps * kCount; ++i) {
        const int step = i / kCount;
        load_vector_if(step * kStepK < valid, runs[step][i % kCount], rows[i % kCount] + step * kStepK);
      }
    } else {
      T values[kSteps][kCount][kRun];
#pragma unroll
      for (int i = 0; i < kSteps * kRun; ++i) {
        const int k = i / kRun * kStepK + i % kRun;
#pragma unroll
        for (int row = 0; row < kCount; ++row) {
          values[i / kRun][row][i % kRun] = load_if(k < valid, rows[row] + k * operand.col_stride);
        }
      }
      memcpy(runs, values, sizeof values);
    }
#pragma unroll
    for (const T*& row : rows) row += kBlockK * operand.col_stride;
  }

  const Job& job_;
  void* const shared_;
  const int64_t first_, end_;  // of this warp's K
  const T *a_[kARows], *b_[kBRows];
};

}  // namespace fusedops::portable
