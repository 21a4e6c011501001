// Programmatic dependent launch. Shared by CUDA and ROCm, where kernels never start early.
#pragma once

#include "numeric.cuh"

namespace fusedops {

// From Hopper on, our kernels may start before the previous one in the stream has ended. Until this returns they must
// not read or write global memory; prefetching into L2 is safe, since later writes land in L2 too.
__device__ __forceinline__ void griddepcontrol_wait() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has said so, the next kernel may start in that way.
__device__ __forceinline__ void griddepcontrol_launch_dependents() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Both, for a kernel that has nothing to do before it waits.
__device__ __forceinline__ void wait_and_launch_dependents() {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
}

struct Geometry {
  dim3 grid, threads;
  int shared_bytes = 0, cluster = 1;
};

// Launches a kernel that takes one struct and calls griddepcontrol_wait(). Each backend defines this.
Status launch_early(const void* kernel, const Context& context, const Geometry& geometry, const void* params);

}  // namespace fusedops
