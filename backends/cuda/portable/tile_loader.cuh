// Brings an operand with any strides into shared memory, a block of K at a time.
#pragma once

#include "../../common/epilogue.cuh"
#include "../../common/pack.cuh"
#include "../scheduler.cuh"
#include "shape.cuh"

namespace fusedops::portable {

// Copying whole vectors takes half the instructions, so small tiles count lines that end within one as unaligned.
template <typename S>
void prepare_for_loader(Operand& operand, int64_t k) {
  const bool col_dense = is_col_dense(operand.layout);
  if (S::kReadsUnaligned && is_aligned(operand.layout) &&
      (col_dense ? operand.extent : k) % kPackWidth<typename S::T>) {
    operand.layout = col_dense ? Layout::kColUnaligned : Layout::kRowUnaligned;
  }
}

// A thread copies the same 16 bytes of every few lines, so all that changes from one copy to the next is two addresses.
template <typename S, int kExtent, bool kMayGate>
class TileLoader {
  using T = typename S::T;
  static constexpr int kVector = kPackWidth<T>, kCopies = kExtent * S::kBlockK / kVector / S::kThreads;
  static_assert(kCopies >= 2, "a gated tile has two halves");

 public:
  __device__ __forceinline__ TileLoader(const Operand& operand, int batch, int64_t start, int64_t end, int64_t first_k)
      : operand_(operand) {
    const int rows = min(end - start, int64_t{kExtent});
    with_orientation(operand, [&](auto col_dense) {
      using Layout = StageLayout<S, kExtent, col_dense>;
      constexpr uint32_t kLineVectors = Layout::kLineBytes / 16, kLineStep = S::kThreads / kLineVectors;
      const uint32_t line = S::thread() / kLineVectors, inner = S::thread() % kLineVectors * kVector;
      const uint32_t row = col_dense ? inner : line, k = col_dense ? line : inner;
      target_ = Layout::offset(row, k), k_ = k, rows_left_ = rows - row;
      source_ = static_cast<const T*>(operand.data) + offset_of(operand, uint32_t(batch), start + row, first_k + k);
      stride_ = kLineStep * (col_dense ? operand.col_stride : operand.row_stride);
      to_second_half_ = kCopies / 2 * stride_, lines_to_second_half_ = kCopies / 2 * kLineStep;
      if (!rarely(kMayGate && operand.up)) return;
      // The second half of a gated tile is the same columns of the up matrix.
      const int64_t to_up = static_cast<const T*>(operand.up) - static_cast<const T*>(operand.data);
      if (!col_dense) {
        to_second_half_ = to_up, lines_to_second_half_ = 0;
      } else if (row >= kExtent / 2) {
        source_ += to_up - kExtent / 2 * operand.row_stride, rows_left_ += kExtent / 2;
      }
    });
  }

  __device__ const T* source() const { return source_; }

  // Starts on the next block, of which `valid_k` values exist. Zeros take the place of all that does not.
  __device__ __forceinline__ void load(uint8_t* stage, int valid_k, bool via_l1 = false) {
    if (S::kReadsUnaligned && rarely(!is_aligned(operand_.layout))) {
      load_unaligned(stage, valid_k);
    } else {
      for_each_copy(valid_k, [&](int, uint32_t target, const T* source, int valid) {
        const int bytes = !S::kReadsUnaligned ? valid * sizeof(T) : valid > 0 ? 16 : 0;
        via_l1 ? cp_async<16, true>(stage + target, source, bytes) : cp_async<16>(stage + target, source, bytes);
      });
    }
    source_ += S::kBlockK * operand_.col_stride;
  }

 private:
  using ColDense = StageLayout<S, kExtent, true>;
  using RowDense = StageLayout<S, kExtent, false>;
  static constexpr int kColLineStep = S::kThreads * 16 / ColDense::kLineBytes;
  static constexpr int kRowLineStep = S::kThreads * 16 / RowDense::kLineBytes;

  __device__ bool col_dense() const { return is_col_dense(operand_.layout); }
  __device__ int line_step() const { return col_dense() ? kColLineStep : kRowLineStep; }

  __device__ __forceinline__ void load_unaligned(uint8_t* stage, int valid_k) const {
    const int64_t step = col_dense() ? operand_.row_stride : operand_.col_stride;
    if (sizeof(T) == 4 || operand_.in_words) {
      for_each_copy(valid_k, [&](int, uint32_t target, const T* source, int valid) {
#pragma unroll
        for (int word = 0; word < 4; ++word, source += sizeof(T) == 4 ? step : 2) {
          cp_async<4>(stage + target + 4 * word, source, word * kVector / 4 < valid ? 4 : 0);
        }
      });
    } else {
      // There is no two-byte asynchronous copy. Fetch everything first, so that the loads overlap.
      alignas(16) T values[kCopies][kVector];
      for_each_copy(valid_k, [&](int copy, uint32_t, const T* source, int valid) {
#pragma unroll
        for (int i = 0; i < kVector; ++i, source += step) values[copy][i] = load_if(i < valid, source);
      });
      for_each_copy(valid_k, [&](int copy, uint32_t target, const T*, int) {
        *reinterpret_cast<uint4*>(stage + target) = reinterpret_cast<const uint4&>(values[copy]);
      });
    }
  }

  // Calls body(copy, offset in the stage, source, elements that exist).
  template <typename Body>
  __device__ __forceinline__ void for_each_copy(int valid_k, Body body) const {
    const int valid = max(min(col_dense() ? rows_left_ : valid_k - k_, kVector), 0);
    const int first_lines_left = col_dense() ? valid_k - k_ : rows_left_;
    const int target_step = col_dense() ? kColLineStep * ColDense::kPitch : kRowLineStep * RowDense::kPitch;
    const T* source = source_;
    int lines_left = first_lines_left;
#pragma unroll
    for (int i = 0; i < kCopies; ++i, source += stride_, lines_left -= line_step()) {
      if (kMayGate && i == kCopies / 2) {
        source = source_ + to_second_half_, lines_left = first_lines_left - lines_to_second_half_;
      }
      // Else the compiler keeps every copy's offset in a register, and CUDA 13.0 then leaves some addresses undefined.
      asm volatile("" : "+l"(source));
      const uint32_t swizzle =
          (col_dense() ? ColDense::offset(0, i * kColLineStep) : RowDense::offset(i * kRowLineStep, 0)) % 128;
      body(i, (target_ ^ swizzle) + i * target_step, source, lines_left > 0 ? valid : 0);
    }
  }

  const Operand& operand_;
  const T* source_;
  int64_t stride_, to_second_half_;
  uint32_t target_;
  int k_, rows_left_, lines_to_second_half_;
};

}  // namespace fusedops::portable
