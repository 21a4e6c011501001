// Element types, and conversion between them and float32. Shared by CUDA and ROCm.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "abi.h"

namespace fusedops {

__host__ __device__ constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

template <typename T, typename U>
__host__ __device__ constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

__device__ __forceinline__ float to_float(float value) { return value; }
__device__ __forceinline__ float to_float(__half value) { return __half2float(value); }
__device__ __forceinline__ float to_float(__nv_bfloat16 value) { return __bfloat162float(value); }

template <typename T>
__device__ __forceinline__ T from_float(float value);
template <>
__device__ __forceinline__ float from_float<float>(float value) {
  return value;
}
template <>
__device__ __forceinline__ __half from_float<__half>(float value) {
  return __float2half(value);
}
template <>
__device__ __forceinline__ __nv_bfloat16 from_float<__nv_bfloat16>(float value) {
  return __float2bfloat16(value);
}

// Calls `body` with a value of the C++ type that `dtype` names.
template <typename Body>
__device__ __forceinline__ void with_element_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) {
    body(float{});
  } else if (dtype == DType::kBFloat16) {
    body(__nv_bfloat16{});
  } else {
    body(__half{});
  }
}

__device__ __forceinline__ float load_as_float(const void* data, DType dtype, int64_t index) {
  float value;
  with_element_type(dtype, [&](auto type) { value = to_float(static_cast<const decltype(type)*>(data)[index]); });
  return value;
}

__device__ __forceinline__ void store_from_float(void* data, DType dtype, int64_t index, float value) {
  with_element_type(dtype, [&](auto type) {
    using T = decltype(type);
    static_cast<T*>(data)[index] = from_float<T>(value);
  });
}

}  // namespace fusedops
