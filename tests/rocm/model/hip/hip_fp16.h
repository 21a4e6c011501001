// HIP's float16, on the host model.
#pragma once

#include "hip_runtime.h"

struct __half {
  _Float16 value;
};
struct __half2 {
  __half x, y;
};

inline float __half2float(__half half) { return half.value; }
inline __half __float2half(float value) { return {static_cast<_Float16>(value)}; }
inline __half2 __float22half2_rn(float2 pair) { return {__float2half(pair.x), __float2half(pair.y)}; }
