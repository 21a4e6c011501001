// Launching a kernel on a one-dimensional range of blocks of any length. Shared by CUDA and ROCm.
#pragma once

#include <algorithm>

#include "early_start.cuh"

namespace fusedops {

// HIP counts the threads along a grid's axis in 32 bits, so long ranges fold into a second axis.
constexpr int64_t kMaxBlocksPerAxis = 1 << 21;

// This block's place in the range. A folded range is rounded up, so the kernel must check it.
__device__ __forceinline__ int64_t block_index() { return int64_t{blockIdx.y} * gridDim.x + blockIdx.x; }

// On CUDA the kernel must call griddepcontrol_wait() before it touches global memory.
template <typename Arguments>
Status launch_blocks(void (*kernel)(Arguments), int64_t blocks, int threads, const Arguments& arguments,
                     const Context& context) {
  const int64_t folds = ceil_div(blocks, kMaxBlocksPerAxis);
  const dim3 grid(static_cast<unsigned>(ceil_div(blocks, folds)), static_cast<unsigned>(folds));
  return launch_early(reinterpret_cast<const void*>(kernel), context, {grid, threads}, &arguments);
}

// The host's counterpart of with_element_type: returns what `body` makes of a value of the type.
template <typename Body>
auto for_element_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  return dtype == DType::kBFloat16 ? body(__nv_bfloat16{}) : body(__half{});
}

}  // namespace fusedops
