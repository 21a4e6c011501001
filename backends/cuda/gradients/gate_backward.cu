// Both gradients of activation(z) * up, in one pass over memory.
#include "../../common/activations.cuh"
#include "../../common/backward_abi.h"
#include "../../common/gradients_abi.h"
#include "../../common/launch.cuh"
#include "../../common/pack.cuh"

namespace fusedops {
namespace {

constexpr int kThreads = 256;

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads) gate_backward_kernel(GateBackwardProblem problem) {
  wait_and_launch_dependents();
  const int64_t index = (block_index() * kThreads + threadIdx.x) * kWidth;
  if (index >= problem.count) return;
  Pack<T, kWidth> grad, z, up;
  grad.load(static_cast<const T*>(problem.grad) + index);
  z.load(static_cast<const T*>(problem.z) + index);
  up.load(static_cast<const T*>(problem.up) + index);
  float dz[kWidth], dup[kWidth];
  with_activation(problem.activation, [&](auto tag) {
    constexpr Activation kActivation = decltype(tag)::value;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float gate = activate<kActivation, T>(z[i], 0.0f);
      dz[i] = backpropagate<kActivation, T>(grad[i] * up[i], needs_preactivation(kActivation) ? z[i] : gate, 0.0f);
      dup[i] = grad[i] * gate;
    }
  });
  Pack<T, kWidth>::rounded(dz).store(static_cast<T*>(problem.dz) + index);
  Pack<T, kWidth>::rounded(dup).store(static_cast<T*>(problem.dup) + index);
}

}  // namespace
}  // namespace fusedops

using namespace fusedops;

Status fusedops_gate_backward(const GateBackwardProblem* problem, const Context* context) {
  return for_element_type(problem->dtype, [&](auto type) {
    using T = decltype(type);
    bool packs = problem->count % kPackWidth<T> == 0;
    for (const void* data :
         std::initializer_list<const void*>{problem->grad, problem->z, problem->up, problem->dz, problem->dup}) {
      packs &= is_aligned(data, kPackBytes);
    }
    return launch_blocks(packs ? gate_backward_kernel<T, kPackWidth<T>> : gate_backward_kernel<T, 1>,
                         ceil_div(problem->count, kThreads * (packs ? kPackWidth<T> : 1)), kThreads, *problem,
                         *context);
  });
}
