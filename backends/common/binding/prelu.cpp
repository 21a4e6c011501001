// Bias and PReLU along any axis, and their backward pass. Results are dense, with their axes in the order of x's.
#include <numeric>
#include <stdexcept>

#include "../backward_abi.h"
#include "../prelu_abi.h"
#include "folding.h"
#include "predicates.h"

namespace fusedops::binding {
namespace {

// The tensor's axes, outermost first.
Dims storage_order(const Tensor& x) {
  Dims order(x.sizes, x.dim);
  std::iota(order.values, order.values + x.dim, 0);
  std::sort(order.values, order.values + x.dim, [&](int64_t a, int64_t b) { return x.strides[a] > x.strides[b]; });
  return order;
}

bool is_dense(const Tensor& x) {
  const Dims order = storage_order(x);
  for (int64_t i = x.dim - 1, stride = 1; i >= 0; stride *= x.sizes[order[i--]]) {
    if (x.sizes[order[i]] != 1 && x.strides[order[i]] != stride) return false;
  }
  return true;
}

// A dense and aligned copy, with the strides that torch.empty_like gives; None if x is so already.
Tensor copy_unless_dense(const Tensor& x) {
  if (is_dense(x) && reinterpret_cast<uintptr_t>(x.data) % 16 == 0) return {};
  AtenTensorHandle copy;
  if (aoti_torch_clone(x.handle(), &copy)) throw std::runtime_error("out of memory: tried to copy the input");
  return Tensor(copy);
}

Tensor empty_like(const Call& call, const Tensor& x) {
  return call.empty(Dims(x.sizes, x.dim), Dims(x.strides, x.dim), *x.dtype);
}

struct Operands {
  int64_t axis, channels;
  Vector alpha, bias;
};

std::optional<Operands> describe(const Tensor& x, const Tensor& alpha, const Tensor& bias, int64_t axis) {
  if (!x.dtype || !x.usable_on(x.device) || axis < -x.dim || axis >= x.dim) return {};
  const auto slopes = column_vector(alpha, x.size(axis), *x.dtype, x.device, /*may_repeat=*/true);
  const auto addends = column_vector(bias, x.size(axis), *x.dtype, x.device, /*may_repeat=*/false);
  if (!slopes || !addends) return {};
  return Operands{axis < 0 ? axis + x.dim : axis, x.size(axis), *slopes, *addends};
}

Tensor prelu(const Tensor& x, const OptionalTensor& alpha, const OptionalTensor& bias, int64_t axis, double slope) {
  const std::optional<Operands> operands = describe(x, alpha, bias, axis);
  if (!operands) return {};
  const Call call(x.device);
  Tensor out = copy_unless_dense(x);
  const void* source = out ? out.data : x.data;
  if (!out) out = empty_like(call, x);
  const int64_t count = out.numel();
  if (count == 0) return out;

  const bool varies = operands->channels > 1 && (bias || operands->alpha.stride != 0);
  const int64_t channels = varies ? operands->channels : 1, inner = varies ? out.stride(axis) : 1;
  const PReluProblem problem{
      count / (channels * inner), channels, inner, *x.dtype, source, out.data, operands->bias, operands->alpha,
      static_cast<float>(slope)};
  call.check(fusedops_prelu(&problem, call.context()));
  return out;
}

// Sees grad and the dense x as batches of matrices whose columns are the channels. False if grad's strides forbid it.
bool describe_matrices(const Tensor& grad, const Tensor& x, int64_t axis, ActivationBackwardProblem& problem) {
  Folding<2> folding;
  const Dims order = storage_order(x);
  for (int64_t i = 0; i < x.dim; ++i) {
    if (order[i] != axis) folding.add(x.size(order[i]), {grad.stride(order[i]), x.stride(order[i])});
  }
  const auto matrix = [&](int operand, const Tensor& tensor) -> Matrix {
    return {tensor.data, folding.batch.strides[operand], folding.rows.strides[operand], tensor.stride(axis), *x.dtype};
  };
  problem.batch = folding.batch.size;
  problem.m = folding.rows.size;
  problem.n = x.size(axis);
  problem.grad = matrix(0, grad);
  problem.saved = matrix(1, x);
  return folding.count() <= 2;
}

// Returns the gradients of x, alpha and bias: those that are wanted.
std::array<Tensor, 3> prelu_backward(const Tensor& grad, const Tensor& input, const OptionalTensor& alpha,
                                     const OptionalTensor& bias, int64_t axis, double slope, bool wants_x,
                                     bool wants_alpha, bool wants_bias) {
  const std::optional<Operands> operands = describe(input, alpha, bias, axis);
  if (!operands || !is_like(grad, input) || (wants_alpha && !alpha) || (wants_bias && !bias)) {
    throw std::invalid_argument("the gradient does not match what the forward pass saved");
  }
  const Call call(input.device);
  const Tensor dense = copy_unless_dense(input);
  const Tensor& x = dense ? dense : input;
  Tensor dx = wants_x ? empty_like(call, x) : Tensor();
  Tensor dalpha = wants_alpha ? call.empty(Dims(alpha.sizes, alpha.dim), {1}, *alpha.dtype) : Tensor();
  Tensor dbias = wants_bias ? call.empty({operands->channels}, {1}, *bias.dtype) : Tensor();

  if (x.numel() == 0) {
    for (const Tensor* sums : {&dalpha, &dbias}) {
      if (*sums && aoti_torch_zero_(sums->handle())) throw std::runtime_error("torch failed to clear a gradient");
    }
  } else if (dx || dalpha || dbias) {
    ActivationBackwardProblem problem = {};
    Tensor gathered;
    if (!describe_matrices(grad, x, operands->axis, problem)) {
      gathered = call.copy(grad, Dims(x.sizes, x.dim), Dims(x.strides, x.dim));
      describe_matrices(gathered, x, operands->axis, problem);
    }
    problem.dz = problem.saved;
    problem.dz.data = dx.data;
    problem.activation = Activation::kPRelu;
    problem.slope = slope;
    problem.alpha = operands->alpha;
    problem.bias = operands->bias;
    problem.single_slope = alpha && alpha.numel() == 1;
    if (dalpha) problem.dalpha = {dalpha.data, *dalpha.dtype};
    if (dbias) problem.dbias = {dbias.data, *dbias.dtype};
    call.check(fusedops_activation_backward(&problem, call.context()));
  }
  return {std::move(dx), std::move(dalpha), std::move(dbias)};
}

FUSEDOPS_BIND(prelu, "(Tensor x, Tensor? alpha, Tensor? bias, int axis, float slope) -> Tensor?");
FUSEDOPS_BIND(prelu_backward,
              "(Tensor grad, Tensor x, Tensor? alpha, Tensor? bias, int axis, float slope, bool wants_x, "
              "bool wants_alpha, bool wants_bias) -> (Tensor?, Tensor?, Tensor?)");

}  // namespace
}  // namespace fusedops::binding
