// Moves one operand's tiles from memory through registers into LDS, turning them so that k is dense.
#pragma once

#include "lds_layout.h"
#include "target.h"

namespace fusedops::rocm {

// The rows of a, or the columns of b, as lines along k.
struct Operand {
  const void* data;
  int64_t lines, batch_stride, line_stride, k_stride;
  bool k_dense;  // which way the packs run
};

template <typename T, int kLines>
class OperandLoader {
 public:
  __device__ __forceinline__ OperandLoader(const Operand& operand, int64_t batch, int64_t first_line, int64_t first_k)
      : operand_(operand), share_(share_of<T>(threadIdx.x, operand.k_dense)) {
    const int64_t line = first_line + share_.line;
    lines_left_ = share_.line < kLines ? at_most(operand.lines - line, kWidth) : 0;
    source_ = static_cast<const T*>(operand.data) + batch * operand.batch_stride + line * operand.line_stride +
              (first_k + share_.depth) * operand.k_stride;
  }

  // Starts reading the next tile. Whatever lies past the last line, or past `depth` values of k, reads as zero.
  __device__ __forceinline__ void fetch(int depth) {
    const bool k_dense = operand_.k_dense;
    const int lines = unhoisted(lines_left_);
    const int packs = k_dense ? lines : depth - share_.depth, elements = k_dense ? depth - share_.depth : lines;
    const int64_t pack_stride = k_dense ? operand_.line_stride : operand_.k_stride;
    const int64_t element_stride = k_dense ? operand_.k_stride : operand_.line_stride;
#pragma unroll
    for (Staged& pack : packs_) pack = {};
    if (elements >= kWidth && element_stride == 1) {
#pragma unroll
      for (int i = 0; i < kPacksPerThread; ++i) {
        // AMD's 16-byte loads need no more than the element's alignment, so odd pitches and offsets cost nothing here.
        if (i < packs) __builtin_memcpy(&packs_[i], source_ + i * pack_stride, kPackBytes);
      }
    } else {
#pragma unroll 1
      for (int element = at_most(elements, kWidth) - 1; element >= 0; --element) {
#pragma unroll
        for (int i = 0; i < kPacksPerThread; ++i) {
          if (i < packs) shift_in(packs_[i], source_ + i * pack_stride + element * element_stride);
        }
      }
    }
    source_ += kTileDepth<T> * operand_.k_stride;
  }

  __device__ __forceinline__ void deposit(char* tile) const {
    if (share_.line >= kLines) return;
    // The share's first line is a multiple of the lines that it covers, so their offsets differ by constant bits.
    const int corner = unhoisted(lds_offset(share_.line, share_.depth * sizeof(T)));
    const auto place = [&](int line) { return tile + (corner ^ lds_offset(line, 0)); };
    if (operand_.k_dense) {
#pragma unroll
      for (int i = 0; i < kPacksPerThread; ++i) packs_[i].store(reinterpret_cast<T*>(place(i)));
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) turned(i).store(reinterpret_cast<T*>(place(i)));
    }
  }

 private:
  static constexpr int kWidth = kPackWidth<T>;
  using Staged = Pack<T, kWidth>;

  __device__ __forceinline__ static int at_most(int64_t value, int limit) {
    return value < 0 ? 0 : value < limit ? value : limit;
  }

  // Makes `*source` the first element, and moves the others up.
  __device__ __forceinline__ static void shift_in(Staged& pack, const T* source) {
    Pack<T, 1> element;
    element.load(source);
#pragma unroll
    for (int i = Staged::kWords - 1; i > 0; --i) {
      pack.words[i] = sizeof(T) == 4 ? pack.words[i - 1] : pack.words[i] << 16 | pack.words[i - 1] >> 16;
    }
    pack.words[0] = sizeof(T) == 4 ? element.words[0] : pack.words[0] << 16 | element.words[0];
  }

  // Element `i` of each pack: four values of k for one line.
  __device__ __forceinline__ Pack<T, kPacksPerThread> turned(int i) const {
    if constexpr (sizeof(T) == 4) {
      return {{packs_[0].words[i], packs_[1].words[i], packs_[2].words[i], packs_[3].words[i]}};
    } else {
      const auto bits = [&](int pack) { return packs_[pack].words[i / 2] >> (i % 2 * 16) & 0xffffu; };
      return {{bits(0) | bits(1) << 16, bits(2) | bits(3) << 16}};
    }
  }

  const Operand& operand_;
  Share share_;
  int lines_left_;
  const T* source_;
  Staged packs_[kPacksPerThread];
};

}  // namespace fusedops::rocm
