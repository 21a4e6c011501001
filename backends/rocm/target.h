// What the kernels need to know of the architecture that they are being compiled for.
#pragma once

#include <hip/hip_runtime.h>

#if defined(__gfx1100__) || defined(__gfx1101__) || defined(__gfx1102__) || defined(__gfx1150__) || defined(__gfx1151__)
#define FUSEDOPS_RDNA 3
#elif defined(__gfx1200__) || defined(__gfx1201__)
#define FUSEDOPS_RDNA 4
#elif defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__) || !defined(__HIP_DEVICE_COMPILE__)
#define FUSEDOPS_RDNA 0
#else
#error "fusedops has no matrix-core kernel for this AMD architecture"
#endif

namespace fusedops::rocm {

constexpr int kWaveSize = FUSEDOPS_RDNA ? 32 : 64;
constexpr int kSimds = 4;  // of a compute unit, or on RDNA of the pair that HIP counts as one

#ifdef __gfx950__
constexpr int kLdsStages = 2;  // 160 KiB of LDS hold the next tiles beside the current ones
#else
constexpr int kLdsStages = 1;
#endif

// Consecutive blocks go to the dies in turn, and each die has its own L2 cache.
#if defined(__gfx942__) || defined(__gfx950__)
constexpr int kDies = 8;
#else
constexpr int kDies = 1;
#endif

// Whether the half-precision matrix instructions read subnormal inputs as zero.
#ifdef __gfx90a__
constexpr bool kFlushesSubnormals = true;
#else
constexpr bool kFlushesSubnormals = false;
#endif

// Hides a value from the optimiser. What follows from it is then recomputed where it is used, instead of being
// hoisted out of the main loop into registers that the sums need.
template <typename T>
__device__ __forceinline__ T unhoisted(T value) {
  asm volatile("" : "+v"(value));
  return value;
}

// The same for a kernel argument: its fields are read again, rather than kept in scalar registers.
template <typename T>
__device__ __forceinline__ const T& reread(const T& argument) {
  uint32_t zero = 0;
  asm volatile("" : "+r"(zero));
  return (&argument)[__builtin_amdgcn_readfirstlane(zero)];
}

}  // namespace fusedops::rocm
