// Division by a value that is fixed for a whole launch. Shared by CUDA and ROCm.
#pragma once

#include <type_traits>

#include "numeric.cuh"

namespace fusedops {

// A multiplication and a shift, exact for numbers whose top bit is clear.
template <typename Unsigned>
struct BasicDivisor {
  Unsigned value, multiplier;
  uint32_t shift;

  static BasicDivisor of(Unsigned value) {
    using Double = std::conditional_t<sizeof(Unsigned) == 4, uint64_t, unsigned __int128>;
    const uint32_t shift = value > 1 ? 64 - __builtin_clzll(value - 1) : 0;
    return {value, static_cast<Unsigned>((((Double{1} << shift) - value) << 8 * sizeof(Unsigned)) / value + 1), shift};
  }

  // The same divisor for a type that is no wider and still holds it.
  template <typename Narrow>
  __device__ BasicDivisor<Narrow> as() const {
    constexpr int kDropped = 8 * (sizeof(Unsigned) - sizeof(Narrow));
    return {static_cast<Narrow>(value), static_cast<Narrow>(((multiplier - 1) >> kDropped) + 1), shift};
  }

  __device__ Unsigned quotient(Unsigned n) const {
    if constexpr (sizeof(Unsigned) == 4) {
      return (__umulhi(n, multiplier) + n) >> shift;
    } else {
      return (__umul64hi(n, multiplier) + n) >> shift;
    }
  }

  // Returns the quotient and leaves the remainder in `n`.
  template <typename Integer>
  __device__ Integer take(Integer& n) const {
    const Unsigned result = quotient(n);
    n -= result * value;
    return result;
  }
};

using Divisor = BasicDivisor<uint32_t>;
using WideDivisor = BasicDivisor<uint64_t>;

}  // namespace fusedops
