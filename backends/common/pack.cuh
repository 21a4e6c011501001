// Adjacent elements that travel between memory and registers in one access. Shared by CUDA and ROCm.
#pragma once

#include <type_traits>

#include "numeric.cuh"

namespace fusedops {

constexpr int kPackBytes = 16;

template <typename T>
constexpr int kPackWidth = kPackBytes / sizeof(T);

inline bool is_aligned(const void* pointer, size_t bytes) { return reinterpret_cast<uintptr_t>(pointer) % bytes == 0; }

template <typename To, typename From>
__device__ __forceinline__ To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

// Holds raw words: nothing waits for a load until an element is asked for, so several loads can be in flight.
template <typename T, int kWidth>
struct Pack {
  static constexpr int kWords = ceil_div(kWidth * sizeof(T), 4);
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  using Access = std::conditional_t<kWords == 4, uint4, uint2>;

  uint32_t words[kWords];

  __device__ __forceinline__ void load(const T* source) {
    if constexpr (kWidth == 1) {
      load_first(source);
    } else {
      *this = bits_as<Pack>(*reinterpret_cast<const Access*>(source));
    }
  }

  __device__ __forceinline__ void load_first(const T* source) { words[0] = *reinterpret_cast<const Bits*>(source); }

  // A stride of 0 loads only the first element; `repeat_first` then fills the pack, once the data is needed.
  __device__ __forceinline__ void load(const T* source, bool repeats) {
    kWidth > 1 && repeats ? load_first(source) : load(source);
  }

  __device__ __forceinline__ void repeat_first() {
    if constexpr (kWidth > 1) {
      const uint32_t word = sizeof(T) == 2 ? words[0] * 0x10001u : words[0];
#pragma unroll
      for (uint32_t& each : words) each = word;
    }
  }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return bits_as<float>(words[i]);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      return bits_as<float>(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    } else {
      return to_float(bits_as<T>(static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16))));
    }
  }

  __device__ __forceinline__ static Pack rounded(const float (&values)[kWidth]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kWidth == 1 || sizeof(T) == 4) {
        pack.words[i] = bits_as<Bits>(from_float<T>(values[i]));
      } else if constexpr (std::is_same_v<T, __half>) {
        pack.words[i] = bits_as<uint32_t>(__float22half2_rn(make_float2(values[2 * i], values[2 * i + 1])));
      } else {
        pack.words[i] = bits_as<uint32_t>(__float22bfloat162_rn(make_float2(values[2 * i], values[2 * i + 1])));
      }
    }
    return pack;
  }

  __device__ __forceinline__ void store(T* target) const {
    if constexpr (kWidth == 1) {
      *reinterpret_cast<Bits*>(target) = static_cast<Bits>(words[0]);
    } else {
      *reinterpret_cast<Access*>(target) = bits_as<Access>(*this);
    }
  }
};

}  // namespace fusedops
