// The backward pass of a matmul's epilogue, in one pass over memory. CUDA and ROCm.
#pragma once

#include "abi.h"

namespace fusedops {

// Whether its gradient needs z. The others' follow from their output.
constexpr bool needs_preactivation(Activation activation) {
  return activation != Activation::kNone && activation != Activation::kRelu && activation != Activation::kTanh &&
         activation != Activation::kSigmoid;
}

// Where a sum over all batches and rows goes. It is taken in float32, in a fixed order, and rounded once.
struct ColumnSums {
  void* data;  // n adjacent values; null when the sum is not wanted
  DType dtype;
};

// dz = grad * activation'(z);  dbias = sum(dz);  dalpha = sum(z > 0 ? 0 : grad * z).
// Every matrix is [batch, m, n]; all three sizes are positive. Any strides work. Full speed needs `saved` and `dz`
// dense along the same axis, rows or columns, and `grad` dense along it too or constant along it.
struct ActivationBackwardProblem {
  int64_t batch, m, n;
  Activation activation;
  float slope;   // PReLU's slope where `alpha` is absent
  Vector alpha;  // its batch_stride is ignored
  Matrix grad;
  // Has the dtype of `grad`. z or the output, by needs_preactivation(); absent for kNone.
  Matrix saved;
  Matrix dz;  // absent when not wanted; the dtype of `grad`, or any dtype if that is float32
  ColumnSums dbias, dalpha;
  bool single_slope;  // dalpha is one value, summed over the columns too
  Vector bias;        // for kPRelu alone: z = saved + bias
};

}  // namespace fusedops

FUSEDOPS_EXPORT fusedops::Status fusedops_activation_backward(const fusedops::ActivationBackwardProblem* problem,
                                                              const fusedops::Context* context);
