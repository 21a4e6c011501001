#pragma once

#include "numeric.cuh"

namespace fusedops {

// Division of numbers under 2^31 by a multiplication and a shift.
struct Divisor {
  uint32_t value, multiplier, shift;

  static Divisor of(uint32_t value) {
    uint32_t shift = 0;
    while ((uint64_t{1} << shift) < value) ++shift;
    return {value, static_cast<uint32_t>((((uint64_t{1} << shift) - value) << 32) / value + 1), shift};
  }
  __device__ uint32_t quotient(uint32_t n) const { return (__umulhi(n, multiplier) + n) >> shift; }
  // Returns the quotient and leaves the remainder in `n`.
  __device__ uint32_t take(uint32_t& n) const {
    const uint32_t result = quotient(n);
    n -= result * value;
    return result;
  }
};

}  // namespace fusedops
