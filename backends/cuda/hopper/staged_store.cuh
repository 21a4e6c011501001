// A warp's way to dense rows of the output: through a buffer in shared memory, a step at a time.
//
// A step is 16 rows by some columns. Value i of a lane lies in row lane / 4 + 8 * (i / 2 % 2) and in
// column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include "pipeline.cuh"

namespace fusedops::hopper {

// Writes a step to a buffer, in swizzled rows, once `wait_for_buffer` has returned.
template <typename T, int kValues, typename Await>
__device__ __forceinline__ void stage_step(uint8_t* buffer, const float (&v)[kValues], int lane,
                                           Await wait_for_buffer) {
  constexpr int kRowBytes = 2 * kValues * sizeof(T);
  if constexpr (sizeof(T) == 2) {
    uint32_t pairs[kValues / 2];
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) pairs[i] = pack<T>(v[2 * i], v[2 * i + 1]);
    const uint32_t row = shared_address(buffer) + swizzled<kRowBytes>(lane % 16, lane / 16 * 16);
    wait_for_buffer();
#pragma unroll
    for (int i = 0; i < kValues / 2; i += 4) stmatrix(row ^ i * 8, pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]);
  } else {
    const uint32_t first = shared_address(buffer) + swizzled<kRowBytes>(lane / 4, lane % 4 * 8);
    wait_for_buffer();
#pragma unroll
    for (int i = 0; i < kValues; i += 2) st_shared_v2((first ^ i / 4 * 32) + i / 2 % 2 * 8 * kRowBytes, v[i], v[i + 1]);
  }
}

// Empties what exists of a buffer into rows of any alignment, the lanes side by side along each.
template <typename Element, int kRowBytes>
__device__ __forceinline__ void copy_elements(const uint8_t* buffer, Element* corner, int64_t row_stride,
                                              const Window& at, int lane) {
  constexpr int kPerLane = kRowBytes / sizeof(Element) / 32, kAtOnce = 4;
  Element* line = corner + lane;
#pragma unroll 1
  for (int first = 0; first < min(at.rows, 16); first += kAtOnce) {
    Element values[kAtOnce * kPerLane];
#pragma unroll
    for (int i = 0; i < kAtOnce * kPerLane; ++i) {
      const uint32_t byte = (i % kPerLane * 32 + lane) * sizeof(Element);
      values[i] = *reinterpret_cast<const Element*>(buffer + swizzled<kRowBytes>(first + i / kPerLane, byte));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * kPerLane; ++i) {
      if (first + i / kPerLane < at.rows && i % kPerLane * 32 + lane < at.cols) line[i % kPerLane * 32] = values[i];
      if (i % kPerLane == kPerLane - 1) line += row_stride;
    }
  }
}

// Empties whole steps of 128-byte rows, side by side, into rows of any alignment in a quarter of the instructions.
// A row holds seven aligned vectors, and one vector's worth of elements before and after them. Eight lanes share it.
template <typename Element>
class RowShifter {
  static constexpr int kBytes = sizeof(Element), kWords = kBytes == 2 ? 5 : 4;

 public:
  __device__ RowShifter(Element* corner, int64_t row_stride, int lane)
      : eight_rows_(8 * row_stride * kBytes), place_(lane % 8) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      row_[i] = lane / 8 * 2 + i;  // neighbouring rows tend to read the same banks
      line_[i] = reinterpret_cast<uint8_t*>(corner + row_[i] * row_stride);
      head_[i] = 16 - reinterpret_cast<uintptr_t>(line_[i]) % 16;
    }
  }

  __device__ __forceinline__ void copy(const uint8_t* buffer, int step) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t vector = head_[i] + 16 * place_, loose = place_ * kBytes + (place_ * kBytes < head_[i] ? 0 : 112);
      uint32_t words[2][kWords];
      Element elements[2];
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {  // rows eight apart are aligned alike
        const auto at = [&](uint32_t byte) { return buffer + swizzled(row_[i], byte) + lower * 8 * 128; };
#pragma unroll
        for (int j = 0; j < kWords; ++j) words[lower][j] = *reinterpret_cast<const uint32_t*>(at(vector + 4 * j & 124));
        elements[lower] = *reinterpret_cast<const Element*>(at(loose & 127));
      }
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        uint32_t* w = words[lower];
#pragma unroll
        for (int j = 0; j < 4 && kBytes == 2; ++j) w[j] = __funnelshift_r(w[j], w[j + 1], head_[i] * 8);
        uint8_t* line = line_[i] + lower * eight_rows_;
        store_bits_if(place_ < 7, line + vector + step * 128, uint4{w[0], w[1], w[2], w[3]});
        store_bits_if(kBytes == 2 || place_ < 4, line + loose + step * 128, elements[lower]);
      }
    }
  }

 private:
  const int64_t eight_rows_;
  const uint32_t place_;
  uint32_t row_[2], head_[2];
  uint8_t* line_[2];
};

}  // namespace fusedops::hopper
