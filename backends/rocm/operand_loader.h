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

  // Reading the next tile takes both of these, in this order. Whatever lies past the last line, or past `depth` values
  // of k, reads as zero.
  //
  // This one reads the packs that are cut short or strided, an element at a time. It waits for every load in flight.
  __device__ __forceinline__ void gather(int depth) {
    const Packs next = next_packs(depth);
#pragma unroll
    for (Chunk& pack : packs_) pack = Chunk{};
    if (next.are_whole()) return;
#pragma unroll 1
    for (int element = at_most(next.elements, kWidth) - 1; element >= 0; --element) {
#pragma unroll
      for (int i = 0; i < kPacksPerThread; ++i) {
        if (i < next.count) shift_in(packs_[i], source_ + i * next.stride + element * next.element_stride);
      }
    }
  }

  // This one starts reading the whole packs, and nothing waits for them until deposit().
  __device__ __forceinline__ void prefetch(int depth) {
    const Packs next = next_packs(depth);
#pragma unroll
    for (int i = 0; i < kPacksPerThread; ++i) {
      if (next.are_whole() && i < next.count)
        packs_[i] = *reinterpret_cast<const Unaligned*>(source_ + i * next.stride);
    }
    source_ += kTileDepth<T> * operand_.k_stride;
  }

  __device__ __forceinline__ void deposit(char* tile) {
    // Otherwise each branch below may get its own copy of the packs, made as they are loaded.
#pragma unroll
    for (Chunk& pack : packs_) pack = unhoisted(pack);
    if (share_.line >= kLines) return;
    // The share's first line is a multiple of the lines that it covers, so their offsets differ by constant bits.
    const int corner = unhoisted(lds_offset(share_.line, share_.depth * sizeof(T)));
    const auto place = [&](int line) { return tile + (corner ^ lds_offset(line, 0)); };
    if (operand_.k_dense) {
#pragma unroll
      for (int i = 0; i < kPacksPerThread; ++i) *reinterpret_cast<Chunk*>(place(i)) = packs_[i];
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) turned(i).store(reinterpret_cast<T*>(place(i)));
    }
  }

 private:
  static constexpr int kWidth = kPackWidth<T>;
  // AMD's 16-byte loads need no more than the element's alignment, so odd pitches and offsets cost nothing here.
  typedef Chunk __attribute__((aligned(2))) Unaligned;

  // What the operand has of a thread's packs.
  struct Packs {
    int count, elements;
    int64_t stride, element_stride;

    __device__ __forceinline__ bool are_whole() const { return elements >= kWidth && element_stride == 1; }
  };

  __device__ __forceinline__ Packs next_packs(int depth) const {
    const int lines = unhoisted(lines_left_), values = depth - share_.depth;
    if (operand_.k_dense) return {lines, values, operand_.line_stride, operand_.k_stride};
    return {values, lines, operand_.k_stride, operand_.line_stride};
  }

  __device__ __forceinline__ static int at_most(int64_t value, int limit) {
    return value < 0 ? 0 : value < limit ? value : limit;
  }

  // Makes `*source` the first element, and moves the others up.
  __device__ __forceinline__ static void shift_in(Chunk& pack, const T* source) {
    Pack<T, 1> element;
    element.load(source);
#pragma unroll
    for (int i = 3; i > 0; --i) {
      pack[i] = sizeof(T) == 4 ? pack[i - 1] : pack[i] << 16 | pack[i - 1] >> 16;
    }
    pack[0] = sizeof(T) == 4 ? element.words[0] : pack[0] << 16 | element.words[0];
  }

  // Element `i` of each pack: four values of k for one line.
  __device__ __forceinline__ Pack<T, kPacksPerThread> turned(int i) const {
    if constexpr (sizeof(T) == 4) {
      return {{packs_[0][i], packs_[1][i], packs_[2][i], packs_[3][i]}};
    } else {
      const auto bits = [&](int pack) { return packs_[pack][i / 2] >> (i % 2 * 16) & 0xffffu; };
      return {{bits(0) | bits(1) << 16, bits(2) | bits(3) << 16}};
    }
  }

  const Operand& operand_;
  Share share_;
  int lines_left_;
  const T* source_;
  // Vectors, not structs of words: the compiler would copy those apart after each load, and so wait for it.
  Chunk packs_[kPacksPerThread];
};

}  // namespace fusedops::rocm
