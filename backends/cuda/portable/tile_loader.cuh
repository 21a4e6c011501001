// Brings tiles of an operand with any strides into shared memory.
#pragma once

#include "../../common/epilogue.cuh"
#include "../job.h"
#include "warps.cuh"

namespace fusedops::portable {

// A tile of kExtent by kBlockK keeps the orientation that it has in global memory: it is lines along the dense axis,
// padded against bank conflicts. Each half of the threads loads half of the extent, which lets a gated tile's second
// half come from the up matrix. A thread copies one run of elements from every few lines.
template <typename T, int kExtent, int kBlockK>
class TileLoader {
  static constexpr int kVector = 16 / sizeof(T), kHalf = kExtent / 2, kHalfThreads = kThreads / 2;
  static constexpr int kRowPitch = kBlockK + kVector, kColPitch = kExtent + 8;
  static constexpr int kPerThread = kExtent * kBlockK / kThreads;

 public:
  static constexpr int kElements = kExtent * kRowPitch > kBlockK* kColPitch ? kExtent * kRowPitch : kBlockK * kColPitch;

  __device__ TileLoader(const Operand& operand, int batch, int64_t start, int64_t end, int64_t k)
      : operand_(operand), k_(k) {
    const int half = threadIdx.x / kHalfThreads, thread = threadIdx.x % kHalfThreads;
    const int run_bits = aligned() ? bits_of(kVector) : 0;
    const int line_bits = (col_dense() ? bits_of(kHalf) : bits_of(kBlockK)) - run_bits;
    const int inner = (thread & (1 << line_bits) - 1) << run_bits, line = thread >> line_bits;
    const int row = col_dense() ? inner : line;
    line_step_ = kHalfThreads >> line_bits;
    first_k_ = col_dense() ? line : inner;
    target_ = index(half * kHalf + row, first_k_);
    start += row + (operand.up ? 0 : half * kHalf);
    rows_left_ = min(end - start, int64_t{kExtent});
    source_ = static_cast<const T*>(operand.up && half ? operand.up : operand.data) +
              offset_of(operand, batch, start, first_k_);
  }

  __device__ bool col_dense() const { return is_col_dense(operand_.layout); }
  __device__ int index(int row, int k) const {
    return row * (col_dense() ? 1 : kRowPitch) + k * (col_dense() ? kColPitch : 1);
  }

  __device__ void load(T* tile, int block) const {
    if (aligned()) {
      visit<kVector>(
          block, [&](int, int at, const T* source, int valid) { cp_async<16>(tile + at, source, valid * sizeof(T)); });
    } else if constexpr (sizeof(T) == 4) {
      visit<1>(block, [&](int, int at, const T* source, int valid) { cp_async<4>(tile + at, source, valid * 4); });
    } else {
      // There is no two-byte asynchronous copy. Fetch everything first, so that the loads overlap.
      T values[kPerThread];
      visit<1>(block, [&](int i, int, const T* source, int valid) { values[i] = load_if(valid, source); });
      visit<1>(block, [&](int i, int at, const T*, int) { tile[at] = values[i]; });
    }
  }

 private:
  static __device__ constexpr int bits_of(int power) { return power > 1 ? 1 + bits_of(power / 2) : 0; }
  __device__ bool aligned() const { return is_aligned(operand_.layout); }

  // Calls body(run, index in the tile, source, elements that exist) for this thread's runs of kRun elements.
  template <int kRun, typename Body>
  __device__ __forceinline__ void visit(int block, Body body) const {
    const int64_t k = int64_t{block} * kBlockK;
    const int k_remaining = int(min(k_ - k, int64_t{kBlockK})) - first_k_;
    const int valid = max(min(col_dense() ? rows_left_ : k_remaining, kRun), 0);
    int lines_left = col_dense() ? k_remaining : rows_left_, at = target_;
    const T* source = source_ + k * operand_.col_stride;
    const int64_t stride = line_step_ * (col_dense() ? operand_.col_stride : operand_.row_stride);
#pragma unroll
    for (int i = 0; i < kPerThread / kRun; ++i) {
      body(i, at, source, lines_left > 0 ? valid : 0);
      source += stride, lines_left -= line_step_, at += line_step_ * (col_dense() ? kColPitch : kRowPitch);
      asm volatile("" : "+r"(at), "+r"(lines_left), "+l"(source));  // else every run's values are hoisted, and spill
    }
  }

  const Operand& operand_;
  const int64_t k_;
  const T* source_;
  int line_step_, first_k_, target_, rows_left_;
};

}  // namespace fusedops::portable
