// Brings tiles of an operand with any strides into shared memory.
#pragma once

#include "../../common/epilogue.cuh"
#include "../job.h"
#include "../ptx.cuh"

namespace fusedops::portable {

constexpr int kThreads = 256;

// A tile of kExtent by kDepth keeps the orientation that it has in global memory. Padded rows avoid bank conflicts.
template <typename T, int kExtent, int kDepth>
class TileLoader {
  static constexpr int kVector = 16 / sizeof(T);
  static constexpr int kRowPitch = kDepth + kVector, kColPitch = kExtent + 8;

 public:
  static constexpr int kElements = kExtent * kRowPitch > kDepth * kColPitch ? kExtent * kRowPitch : kDepth * kColPitch;

  __device__ TileLoader(const Operand& operand, int batch, int64_t start, int64_t end, int64_t depth)
      : operand_(operand),
        offset_(offset_of(operand, batch, start, 0)),
        depth_(depth),
        extent_(min(end - start, int64_t{kExtent})) {}

  __device__ bool col_dense() const { return is_col_dense(operand_.layout); }
  __device__ int index(int row, int depth) const {
    return row * (col_dense() ? 1 : kRowPitch) + depth * (col_dense() ? kColPitch : 1);
  }

  __device__ void prefetch(int block) const {
    visit<2 * kVector>(block, [](int, const T* source, int valid) {
      if (valid) prefetch_l2(source);
    });
  }

  __device__ void load(T* tile, int block) const {
    if (is_aligned(operand_.layout)) {
      visit<kVector>(block, [&](int at, const T* source, int valid) {
        copy_async<16>(tile + at, source, valid * sizeof(T));
      });
    } else if constexpr (sizeof(T) == 4) {
      visit<1>(block, [&](int at, const T* source, int valid) { copy_async<4>(tile + at, source, valid * 4); });
    } else {
      // There is no two-byte asynchronous copy. Fetch everything first, so that the loads overlap.
      T values[kExtent * kDepth / kThreads];
      int count = 0;
      visit<1>(block, [&](int, const T* source, int valid) { values[count++] = valid ? __ldcg(source) : T(0.0f); });
      count = 0;
      visit<1>(block, [&](int at, const T*, int) { tile[at] = values[count++]; });
    }
  }

 private:
  // Calls body(index in the tile, source, elements that exist) for this thread's runs of kWidth elements.
  template <int kWidth, typename Body>
  __device__ __forceinline__ void visit(int block, Body body) const {
    if (col_dense()) {
      visit_oriented<kWidth, true>(block, body);
    } else {
      visit_oriented<kWidth, false>(block, body);
    }
  }

  template <int kWidth, bool kColDense, typename Body>
  __device__ __forceinline__ void visit_oriented(int block, Body body) const {
    constexpr int kRunsPerLine = (kColDense ? kExtent : kDepth) / kWidth, kLines = kColDense ? kDepth : kExtent;
    constexpr int kLineStep = kThreads / kRunsPerLine;
    const int64_t first_depth = int64_t{block} * kDepth;
    const int depth_left = min(depth_ - first_depth, int64_t{kDepth});
    uint32_t thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));  // else the addresses of all six variants are hoisted, and spill
    const int inner = thread % kRunsPerLine * kWidth, first_line = thread / kRunsPerLine;
    if (kLineStep > kLines && first_line >= kLines) return;
    const T* source = static_cast<const T*>(operand_.data) + offset_ +
                      offset_of(operand_, 0, kColDense ? inner : first_line, first_depth + (kColDense ? first_line : inner));
    const int64_t stride = kLineStep * (kColDense ? operand_.col_stride : operand_.row_stride);
    // A gated tile's second half is the same rows of the up matrix.
    const int own_rows = operand_.up ? kExtent / 2 : kExtent;
    const int64_t to_up = static_cast<T*>(operand_.up) - static_cast<T*>(operand_.data) - own_rows * operand_.row_stride;
#pragma unroll
    for (int step = 0; step < kLines; step += kLineStep, source += stride) {
      const int line = first_line + step, row = kColDense ? inner : line;
      const int rows_left = extent_ - (row & (own_rows - 1)), depths_left = depth_left - (kColDense ? line : inner);
      const int valid = rows_left > 0 && depths_left > 0 ? min(kColDense ? rows_left : depths_left, kWidth) : 0;
      body(line * (kColDense ? kColPitch : kRowPitch) + inner, row < own_rows ? source : source + to_up, valid);
    }
  }

  const Operand& operand_;
  const int64_t offset_, depth_;
  const int extent_;
};

}  // namespace fusedops::portable
