// The epilogue's backward pass: dz and the sums for bias and alpha.
#include <stdexcept>

#include "../backward_abi.h"
#include "folding.h"

namespace fusedops::binding {
namespace {

enum Operand { kGrad, kSaved, kDz, kOperands };

void launch(const Call& call, const Tensor& grad, const Tensor& saved, const Tensor& dz, bool transposed,
            ActivationBackwardProblem& problem) {
  Folding<kOperands> folding;
  for (int64_t from_end = grad.dim - 1; from_end > 0; --from_end) {
    folding.add(grad.size(-1 - from_end),
                {broadcast_stride(grad, from_end), broadcast_stride(saved, from_end), broadcast_stride(dz, from_end)});
  }
  if (folding.count() > 2) {
    const Dims sizes(grad.sizes, grad.dim), strides = dense_strides(sizes, transposed);
    const bool keep_saved = !saved || std::equal(saved.strides, saved.strides + saved.dim, strides.values);
    const Tensor new_saved = keep_saved ? Tensor() : call.copy(saved, sizes, strides);
    return launch(call, call.copy(grad, sizes, strides), keep_saved ? saved : new_saved, dz, transposed, problem);
  }
  problem.batch = folding.batch.size;
  problem.m = folding.rows.size;
  problem.n = grad.size(-1);
  problem.grad = folding.matrix(kGrad, grad, problem.n);
  problem.saved = folding.matrix(kSaved, saved, problem.n);
  problem.dz = folding.matrix(kDz, dz, problem.n);
  call.check(fusedops_activation_backward(&problem, call.context()));
}

// Returns dz, dbias and dalpha. A negative dtype says that the gradient is not wanted.
std::array<Tensor, 3> epilogue_backward(const Tensor& grad, const OptionalTensor& saved, const OptionalTensor& alpha,
                                        int64_t activation, double slope, bool transposed, int64_t dz_dtype,
                                        int64_t bias_dtype, bool wants_alpha) {
  const Device device = grad.device;
  const bool grad_fits = grad.dtype && grad.dim > 0 && grad.usable_on(device);
  const bool saved_fits = saved
                              ? saved.usable_on(device) && saved.dtype == grad.dtype &&
                                    std::equal(grad.sizes, grad.sizes + grad.dim, saved.sizes, saved.sizes + saved.dim)
                              : static_cast<Activation>(activation) == Activation::kNone;
  const auto slopes = column_vector(alpha, grad_fits ? grad.size(-1) : 0, alpha.dtype.value_or(DType::kFloat32), device,
                                    /*may_repeat=*/true);
  if (!grad_fits || !saved_fits || !slopes || (wants_alpha && !alpha) ||
      std::max(dz_dtype, bias_dtype) > static_cast<int64_t>(DType::kFloat32)) {
    throw std::invalid_argument("the gradient does not match what the forward pass saved");
  }

  const Call call(device);
  const auto allocate = [&](const Dims& sizes, int64_t dtype, bool is_transposed = false) {
    return dtype < 0 ? Tensor() : call.empty(sizes, dense_strides(sizes, is_transposed), static_cast<DType>(dtype));
  };
  Tensor dz = allocate(Dims(grad.sizes, grad.dim), dz_dtype, transposed);
  Tensor dbias = allocate({grad.size(-1)}, bias_dtype);
  Tensor dalpha = wants_alpha ? allocate(Dims(alpha.sizes, alpha.dim), static_cast<int64_t>(slopes->dtype)) : Tensor();
  if (grad.numel() == 0) {
    for (const Tensor* sums : {&dbias, &dalpha}) {
      if (*sums && aoti_torch_zero_(sums->handle())) throw std::runtime_error("torch failed to clear a gradient");
    }
  } else {
    ActivationBackwardProblem problem = {};
    problem.activation = static_cast<Activation>(activation);
    problem.slope = slope;
    problem.alpha = *slopes;
    if (dbias) problem.dbias = {dbias.data, *dbias.dtype};
    if (dalpha) problem.dalpha = {dalpha.data, *dalpha.dtype};
    problem.single_slope = alpha && alpha.numel() == 1;
    launch(call, grad, saved, dz, transposed, problem);
  }
  return {std::move(dz), std::move(dbias), std::move(dalpha)};
}

FUSEDOPS_BIND(epilogue_backward,
              "(Tensor grad, Tensor? saved, Tensor? alpha, int activation, float slope, bool transposed, int dz_dtype, "
              "int bias_dtype, bool wants_alpha) -> (Tensor?, Tensor?, Tensor?)");

}  // namespace
}  // namespace fusedops::binding
