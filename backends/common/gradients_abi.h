// What the backward passes of gated and grouped products need besides products of the usual kinds. CUDA only.
#pragma once

#include "abi.h"

namespace fusedops {

// For out = activation(z) * up. Every array is `count` adjacent values of `dtype`; count is positive.
struct GateBackwardProblem {
  int64_t count;
  DType dtype;
  Activation activation;  // any but kPRelu
  const void *grad, *z, *up;
  void *dz, *dup;
};

}  // namespace fusedops

FUSEDOPS_EXPORT fusedops::Status fusedops_gate_backward(const fusedops::GateBackwardProblem* problem,
                                                        const fusedops::Context* context);

// A product with groups along K: out[g] = a[:, offsets[g - 1]:offsets[g]] @ b[offsets[g - 1]:offsets[g]], for each g of
// the batch. Offsets are clamped as in MatmulExtension. Of the epilogue, only `out` counts.
FUSEDOPS_EXPORT fusedops::Status fusedops_grouped_outer(const fusedops::MatmulProblem* problem, const int32_t* offsets,
                                                        const fusedops::Context* context);
