// Bias and PReLU in one pass over memory. CUDA and ROCm.
#pragma once

#include "abi.h"

namespace fusedops {

// z = x + bias;  out = z > 0 ? z : alpha * z.
// x and out are dense [outer, channels, inner] arrays, 16-byte aligned, and may be the same. All sizes are positive.
struct PReluProblem {
  int64_t outer, channels, inner;
  DType dtype;
  const void* x;
  void* out;
  Vector bias, alpha;  // one value for each channel
  float slope;         // where `alpha` is absent
};

}  // namespace fusedops

FUSEDOPS_EXPORT fusedops::Status fusedops_prelu(const fusedops::PReluProblem* problem,
                                                const fusedops::Context* context);
