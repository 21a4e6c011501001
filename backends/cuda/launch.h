// Launching a kernel, and the launchers that the files of kernels offer.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <utility>

#include "../common/early_start.cuh"
#include "job.h"
#include "kernel_table.h"

#define FUSEDOPS_TRY(expression) \
  if (const ::fusedops::Status failure = (expression)) return failure

namespace fusedops {

constexpr int kMaxDevices = 64;

// About as many blocks as can start before the previous kernel ends; later ones gain nothing from a prefetch.
constexpr int kEarlyBlocks = 256;

struct Launch : Context {
  Card card;

  Status scratch(int64_t bytes, void*& memory) const {
    memory = allocate(owner, bytes);
    return memory ? nullptr : "out of memory for scratch";
  }
};

Status prepare_launch(const Context& context, Launch& launch);

inline Status status_of(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // so that the next call starts clean
  return cudaGetErrorString(error);
}

// launch_early() for a kernel that may need more shared memory than the default.
template <auto kKernel, typename Params>
Status launch_kernel(const Launch& launch, const Geometry& geometry, const Params& params) {
  static std::atomic<bool> is_allowed[kMaxDevices];
  if (geometry.shared_bytes && !is_allowed[launch.device]) {
    FUSEDOPS_TRY(
        status_of(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, geometry.shared_bytes)));
    is_allowed[launch.device] = true;
  }
  return launch_early(reinterpret_cast<const void*>(kKernel), launch, geometry, &params);
}

// Calls `body` with `kernel` as a compile-time index. Only the rows of kFamily are instantiated.
template <Family kFamily, int kIndex = 0, typename Body>
Status with_kernel(int kernel, Body body) {
  if constexpr (kIndex == kKernelCount) {
    return "the plan names a kernel of another family";
  } else {
    if constexpr (kKernels[kIndex].family == kFamily) {
      if (kernel == kIndex) return body(std::integral_constant<int, kIndex>{});
    }
    return with_kernel<kFamily, kIndex + 1>(kernel, body);
  }
}

// Plans a job of a kind that the library has no product for, and launches all that the plan needs.
Status run_kernels(const Launch& launch, Job& job);

Status launch_hopper(const Launch& launch, const Job& job, const Plan& plan);
Status launch_hopper_narrowed(const Launch& launch, const Job& job, const Plan& plan);
Status launch_hopper_split(const Launch& launch, const Job& job, const Plan& plan);
Status launch_portable_half(const Launch& launch, const Job& job, const Plan& plan);
Status launch_portable_tf32(const Launch& launch, const Job& job, const Plan& plan);
Status launch_portable_split(const Launch& launch, const Job& job, const Plan& plan);
Status launch_small_half(const Launch& launch, const Job& job, const Plan& plan);
Status launch_small_tf32(const Launch& launch, const Job& job, const Plan& plan);
Status launch_small_float(const Launch& launch, const Job& job, const Plan& plan);
Status launch_small_grouped(const Launch& launch, const Job& job, const Plan& plan);
Status launch_portable_thin(const Launch& launch, const Job& job, const Plan& plan);
Status launch_portable_float(const Launch& launch, const Job& job, const Plan& plan);

// A wish to have an operand copied to scratch memory in an aligned layout.
struct Repack {
  Operand* operand;
  Layout layout;
  const int64_t* row_index = nullptr;  // see MatmulExtension
  int64_t source_rows = 0;
};

// Copies up to two operands in one launch, and points them at the copies.
// With `gates_next`, the next kernel starts only once all work before this one is done, and so may run beside it.
Status repack(const Launch& launch, int64_t k, const Repack* wishes, int count, bool gates_next = false);

// Fills in `job.spans`, if the job has groups, for tiles that are `tile_extent` long on the grouped axis.
Status list_group_spans(const Launch& launch, Job& job, int tile_extent);

// Sums the `slices` float32 matrices that `partial` holds for each batch, in order, and runs the job's epilogue.
Status join_slices(const Launch& launch, const Job& job, const Matrix& partial, int slices);

}  // namespace fusedops
