// A chain of narrow Linear layers in one kernel, and its backward pass. Every matrix has the dtype of the first.
#pragma once

#include "backward_abi.h"

namespace fusedops {

constexpr int kMaxMlpDepth = 8, kMaxMlpWidth = 128, kMaxMlpInputs = 512;

// The status of a chain with a layer that this card's shared memory cannot hold.
inline constexpr char kMlpTooLarge[] = "a layer's weights do not fit in shared memory";

// z = input @ weight^T + bias;  out = activation(z).
struct MlpLayer {
  int32_t n, k;   // n is at most kMaxMlpWidth; k is the n of the layer before, or at most kMaxMlpInputs
  Matrix weight;  // [n, k]
  Activation activation;
  float slope;  // PReLU's slope where `alpha` is absent
  Vector bias, alpha;
};

// All sizes are positive.
struct Mlp {
  int64_t m;
  int32_t depth;
  MlpLayer layers[kMaxMlpDepth];
};

// Where a layer's results go: each is a dense [m, n] that starts on 16 bytes, or null. The last layer has an `out`.
struct MlpResults {
  void *out, *preactivation;
};

// A layer's share of the backward pass, with the meanings of ActivationBackwardProblem. The gradient of the weight is
// dz^T @ input, an ordinary product, and is left to the caller.
struct MlpGradients {
  Matrix saved;
  void* dz;  // a dense [m, n], or null
  ColumnSums dbias, dalpha;
  bool single_slope;
};

// A way to run the forward pass. kNone is a product for each layer.
enum class MlpKernel : int32_t { kNone, kFewRows, kManyRows };

}  // namespace fusedops

// The fastest way to run the forward pass on `x`.
FUSEDOPS_EXPORT fusedops::MlpKernel fusedops_choose_mlp_kernel(const fusedops::Mlp* mlp, const fusedops::Matrix* x,
                                                               bool allow_tf32, int32_t device);

// Whether the backward kernel is faster than each layer's own pass.
FUSEDOPS_EXPORT bool fusedops_mlp_backward_wins(const fusedops::Mlp* mlp, bool allow_tf32, int32_t device);

// `results` has an entry for each layer. kFewRows refuses all but dense rows of a limited length.
FUSEDOPS_EXPORT fusedops::Status fusedops_mlp(const fusedops::Mlp* mlp, const fusedops::Matrix* x,
                                              const fusedops::MlpResults* results, const fusedops::Context* context,
                                              fusedops::MlpKernel kernel);

// `gradients` has an entry for each layer. `dx` is a dense [m, k], or null.
FUSEDOPS_EXPORT fusedops::Status fusedops_mlp_backward(const fusedops::Mlp* mlp, const fusedops::Matrix* grad,
                                                       const fusedops::MlpGradients* gradients, void* dx,
                                                       const fusedops::Context* context);
