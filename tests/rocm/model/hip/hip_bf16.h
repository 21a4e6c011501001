// HIP's bfloat16, on the host model.
#pragma once

#include "hip_runtime.h"

struct __hip_bfloat16 {
  uint16_t bits;
};
struct __hip_bfloat162 {
  __hip_bfloat16 x, y;
};

inline float __bfloat162float(__hip_bfloat16 half) { return __builtin_bit_cast(float, uint32_t{half.bits} << 16); }

inline __hip_bfloat16 __float2bfloat16(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  return {static_cast<uint16_t>(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

inline __hip_bfloat162 __float22bfloat162_rn(float2 pair) {
  return {__float2bfloat16(pair.x), __float2bfloat16(pair.y)};
}
