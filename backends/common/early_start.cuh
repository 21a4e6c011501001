// Programmatic dependent launch. Shared by CUDA and ROCm, where kernels never start early.
#pragma once

#include "numeric.cuh"

namespace fusedops {

// From Hopper on, our kernels may start before the previous one in the stream has ended. Until this returns they must
// not read or write global memory; prefetching into L2 is safe, since later writes land in L2 too.
__device__ __forceinline__ void await_previous_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has said so, the next kernel may start in that way.
__device__ __forceinline__ void admit_next_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Both, for a kernel that has nothing to do before it waits.
__device__ __forceinline__ void follow_previous_kernel() {
  await_previous_kernel();
  admit_next_kernel();
}

#ifdef __NVCC__
struct Geometry {
  dim3 grid;
  int threads, shared_bytes = 0, cluster = 1;
};

// Launches a kernel that takes one struct and calls await_previous_kernel().
Status launch_early(const void* kernel, const Context& context, const Geometry& geometry, const void* params);
#endif

}  // namespace fusedops
