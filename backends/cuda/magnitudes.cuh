// Decides, on the device, whether float32 values can be split without loss. docs/numerics.md has the argument.
#pragma once

#include "ptx.cuh"

namespace fusedops {

// Between these powers of two no product, scale or remainder overflows or turns subnormal.
constexpr int kLeastSplitExponent = -60;
constexpr int kMostSplitExponent = 50;

__device__ __forceinline__ float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

// The largest magnitude seen, and the smallest that is not zero. NaN counts as neither: it survives a split.
class Magnitudes {
 public:
  __device__ void include_in_largest(float value) { largest_ = fmaxf(largest_, fabsf(value)); }
  __device__ void include_in_smallest(float value) { smallest_ = min(smallest_, order(value)); }
  __device__ void include(float value) { include_in_largest(value), include_in_smallest(value); }
  __device__ void forget_smallest() { smallest_ = ~0u; }
  __device__ bool all_zero() const { return largest_ == 0.0f; }

  // Shares the largest among each kLanes neighbouring lanes.
  template <int kLanes>
  __device__ void share_largest() {
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2)
      largest_ = fmaxf(largest_, __shfl_xor_sync(kWholeWarp, largest_, step));
  }

  __device__ int top_exponent() const { return max((__float_as_int(largest_) >> 23) - 127, kLeastSplitExponent); }
  __device__ bool any_below(int exponent) const { return smallest_ < order(power_of_two(exponent)); }
  __device__ bool any_extreme() const { return top_exponent() > kMostSplitExponent || any_below(kLeastSplitExponent); }

 private:
  // Drops the sign and wraps zero round to the top.
  static __device__ uint32_t order(float value) { return __float_as_uint(value) * 2 - 1; }

  float largest_ = 0.0f;
  uint32_t smallest_ = ~0u;
};

}  // namespace fusedops
