// tanh, sigmoid and add on strided tensors. CUDA and ROCm.
#pragma once

#include "abi.h"

namespace fusedops {

enum class ElementwiseOp : int32_t { kTanh, kSigmoid, kAdd, kAddScalar };

// A tensor of the problem's sizes, with any non-negative strides; 0 broadcasts.
struct StridedTensor {
  void* data;
  const int64_t* strides;
  DType dtype;
};

// All sizes are positive; the rank may be 0.
struct ElementwiseProblem {
  ElementwiseOp op;
  int32_t rank;
  const int64_t* sizes;
  // `out` is 16-byte aligned and dense in some order of its axes. It has the dtype of `x`, or for kAdd, float32 if
  // that of `y` differs. kAddScalar adds the one element of `y`, or `scalar` if `y` is absent.
  StridedTensor out, x, y;
  float scalar;
};

}  // namespace fusedops

FUSEDOPS_EXPORT fusedops::Status fusedops_elementwise(const fusedops::ElementwiseProblem* problem,
                                                      const fusedops::Context* context);
