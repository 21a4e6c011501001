// The part of HIP that our kernels use, on the host model.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#include "../amdgcn_builtins.h"
#include "../wavefront.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncthreads() model::barrier(__LINE__)
#define __shared__ static  // blocks run one at a time

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct float2 {
  float x, y;
};

inline float2 make_float2(float x, float y) { return {x, y}; }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return static_cast<unsigned __int128>(a) * b >> 64; }

inline int __any(int predicate) {
  const model::Exchange& wave = model::exchange(&predicate, sizeof predicate);
  for (int lane = 0; lane < model::wave_size(); ++lane) predicate |= *reinterpret_cast<const int*>(wave.lanes[lane]);
  return predicate;
}

enum hipError_t { hipSuccess, hipErrorOutOfMemory, hipErrorInvalidConfiguration };
enum hipDeviceAttribute_t {
  hipDeviceAttributeMultiprocessorCount,
  hipDeviceAttributeComputeCapabilityMajor,
  hipDeviceAttributeComputeCapabilityMinor,
};
using hipStream_t = struct Stream*;

// As under ROCm 7 after another library's call has failed. No test passes if we take that error for ours.
inline hipError_t hipGetLastError() { return hipErrorOutOfMemory; }

inline const char* hipGetErrorString(hipError_t error) {
  return error == hipErrorOutOfMemory ? "out of memory" : "invalid launch configuration";
}

inline hipError_t hipGetDeviceCount(int* count) {
  *count = 1;
  return hipSuccess;
}

inline hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  const int values[] = {model::compute_units(), model::capability() / 10, model::capability() % 10};
  *value = values[attribute];
  return hipSuccess;
}

inline hipError_t hipLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t, hipStream_t) {
  return model::run_grid(grid, block, kernel, arguments[0]) ? hipSuccess : hipErrorInvalidConfiguration;
}
