// A chain of narrow layers, and its backward pass.
#ifdef FUSEDOPS_CUDA

#include <stdexcept>

#include "../backward_abi.h"
#include "../mlp_abi.h"
#include "lists.h"
#include "matmul.h"
#include "predicates.h"

namespace fusedops::binding {
namespace {

using Tensors = List<Tensor>;
using OptionalTensors = List<OptionalTensor>;

Matrix matrix_of(const Tensor& tensor) {
  return tensor ? Matrix{tensor.data, 0, tensor.stride(0), tensor.stride(1), *tensor.dtype} : Matrix{};
}

Tensor new_matrix(const Call& call, int64_t rows, int64_t cols, DType dtype) {
  return call.empty({rows, cols}, {cols, 1}, dtype);
}

// False if the layers are too large for this card. Throws for any other failure.
bool ran(const Call& call, Status status) {
  if (status == kMlpTooLarge) return false;
  call.check(status);
  return true;
}

// Empty if the kernels cannot take the layers. `rows` is the input or the result's gradient.
std::optional<Mlp> describe(const Tensor& rows, const Tensors& weights, const OptionalTensors& alphas,
                            const List<int64_t>& activations, const List<double>& slopes) {
  const size_t depth = weights.size();
  if (!is_operand(rows, rows) || rows.dim != 2 || rows.size(0) == 0 || depth < 1 || depth > kMaxMlpDepth) return {};
  if (alphas.size() != depth || activations.size() != depth || slopes.size() != depth) return {};
  Mlp mlp{rows.size(0), int32_t(depth)};
  for (size_t i = 0; i < depth; ++i) {
    const Tensor& weight = weights[i];
    if (!is_operand(weight, rows) || weight.dim != 2) return {};
    const int64_t n = weight.size(0), k = weight.size(1);
    if (n < 1 || n > kMaxMlpWidth || k < 1 || k > kMaxMlpInputs || (i > 0 && k != mlp.layers[i - 1].n)) return {};
    const auto alpha = column_vector(alphas[i], n, *rows.dtype, rows.device, /*may_repeat=*/true);
    if (!alpha) return {};
    mlp.layers[i] = {int32_t(n), int32_t(k), matrix_of(weight), Activation(activations[i]), float(slopes[i]),
                     {},         *alpha};
  }
  return mlp;
}

Tensor transpose_of(const Tensor& matrix) {
  const int64_t sizes[] = {matrix.size(1), matrix.size(0)}, strides[] = {matrix.stride(1), matrix.stride(0)};
  AtenTensorHandle view;
  if (aoti_torch__reinterpret_tensor(matrix.handle(), 2, sizes, strides, 0, &view)) {
    throw std::runtime_error("torch failed to transpose a gradient");
  }
  return Tensor(view);
}

// One product for each layer, with the results of `mlp`.
Tensors one_by_one(const Mlp& chain, const Tensor& x, const Tensors& weights, const OptionalTensors& biases,
                   const OptionalTensors& alphas, bool allow_tf32, bool keep) {
  Tensors results;
  for (int i = 0; i < chain.depth; ++i) {
    const MlpLayer& layer = chain.layers[i];
    auto [out, z] =
        matmul(i ? results.back() : x, transpose_of(weights[i]), biases[i], alphas[i], {}, int64_t(layer.activation),
               layer.slope, 1, 1, false, false, allow_tf32, keep && needs_preactivation(layer.activation));
    if (!keep) results.clear();
    if (z) results.push_back(std::move(z));
    results.push_back(std::move(out));
  }
  std::reverse(results.begin(), results.end());
  return results;
}

// The result; or with `keep`, from the last layer to the first, each one's output and then its z if its gradient needs
// that. Nothing if the operands do not fit. Tests name a kernel where another way would be faster.
Tensors mlp(const Tensor& x, const Tensors& weights, const OptionalTensors& biases, const OptionalTensors& alphas,
            const List<int64_t>& activations, const List<double>& slopes, bool allow_tf32, bool keep, int64_t forced) {
  std::optional<Mlp> chain = describe(x, weights, alphas, activations, slopes);
  if (!chain || biases.size() != weights.size() || x.size(1) != chain->layers[0].k) return {};
  for (int i = 0; i < chain->depth; ++i) {
    const auto bias = column_vector(biases[i], chain->layers[i].n, *x.dtype, x.device, /*may_repeat=*/false);
    if (!bias) return {};
    chain->layers[i].bias = *bias;
  }

  const Matrix input = matrix_of(x);
  const MlpKernel kernel =
      forced ? MlpKernel(forced) : fusedops_choose_mlp_kernel(&*chain, &input, allow_tf32, x.device.index);
  if (kernel == MlpKernel::kNone) return one_by_one(*chain, x, weights, biases, alphas, allow_tf32, keep);

  const Call call(x.device);
  Tensors results;
  MlpResults targets[kMaxMlpDepth] = {};
  for (int i = chain->depth - 1; i >= (keep ? 0 : chain->depth - 1); --i) {
    const MlpLayer& layer = chain->layers[i];
    const auto add_result = [&] { return results.emplace_back(new_matrix(call, chain->m, layer.n, *x.dtype)).data; };
    targets[i].out = add_result();
    if (keep && needs_preactivation(layer.activation)) targets[i].preactivation = add_result();
  }
  return ran(call, fusedops_mlp(&*chain, &input, targets, call.context(), kernel)) ? std::move(results) : Tensors();
}

// The wanted gradients, in the order of x and then each layer's weight, bias and alpha. A layer's input is given if its
// weight's gradient is wanted, and a negative dtype says that its bias's is not. Nothing if the operands do not fit, or
// if separate products would be faster.
Tensors mlp_backward(const Tensor& grad, const OptionalTensors& inputs, const OptionalTensors& saved,
                     const Tensors& weights, const OptionalTensors& alphas, const List<int64_t>& activations,
                     const List<double>& slopes, const List<int64_t>& bias_dtypes, const List<bool>& wants_alphas,
                     bool wants_x, bool allow_tf32, bool is_forced) {
  const std::optional<Mlp> chain = describe(grad, weights, alphas, activations, slopes);
  if (!chain || grad.size(1) != chain->layers[chain->depth - 1].n) return {};
  if (!is_forced && !fusedops_mlp_backward_wins(&*chain, allow_tf32, grad.device.index)) return {};
  for (const size_t size : {inputs.size(), saved.size(), bias_dtypes.size(), wants_alphas.size()}) {
    if (size != weights.size()) return {};
  }
  const auto fits = [&](const Tensor& tensor, int64_t cols) {
    return is_operand(tensor, grad) && has_sizes(tensor, {chain->m, cols});
  };
  for (int i = 0; i < chain->depth; ++i) {
    const MlpLayer& layer = chain->layers[i];
    if (saved[i] ? !fits(saved[i], layer.n) : layer.activation != Activation::kNone) return {};
    if ((inputs[i] && !fits(inputs[i], layer.k)) || bias_dtypes[i] > int64_t(DType::kFloat32)) return {};
    if (wants_alphas[i] && !(alphas[i] && layer.activation == Activation::kPRelu)) return {};
  }

  const Call call(grad.device);
  Tensor dx = wants_x ? new_matrix(call, chain->m, chain->layers[0].k, *grad.dtype) : Tensor();
  Tensor dz[kMaxMlpDepth], dbias[kMaxMlpDepth], dalpha[kMaxMlpDepth];
  MlpGradients gradients[kMaxMlpDepth];
  for (int i = 0; i < chain->depth; ++i) {
    const int64_t n = chain->layers[i].n;
    if (inputs[i]) dz[i] = new_matrix(call, chain->m, n, *grad.dtype);
    if (bias_dtypes[i] >= 0) dbias[i] = call.empty({n}, {1}, DType(bias_dtypes[i]));
    if (wants_alphas[i]) dalpha[i] = call.empty(Dims(alphas[i].sizes, alphas[i].dim), {1}, *alphas[i].dtype);
    const auto sums = [](const Tensor& out) { return out ? ColumnSums{out.data, *out.dtype} : ColumnSums{}; };
    gradients[i] = {matrix_of(saved[i]), dz[i].data, sums(dbias[i]), sums(dalpha[i]), dalpha[i].numel() == 1};
  }
  const Matrix upstream = matrix_of(grad);
  if (!ran(call, fusedops_mlp_backward(&*chain, &upstream, gradients, dx.data, call.context()))) return {};

  Tensors results;
  if (dx) results.push_back(std::move(dx));
  for (int i = 0; i < chain->depth; ++i) {
    if (inputs[i]) {
      auto product = matmul(transpose_of(dz[i]), inputs[i], {}, {}, {}, 0, 0, 1, 1, false, false, allow_tf32, false);
      results.push_back(std::move(product[0]));
      dz[i] = {};
    }
    if (dbias[i]) results.push_back(std::move(dbias[i]));
    if (dalpha[i]) results.push_back(std::move(dalpha[i]));
  }
  return results;
}

FUSEDOPS_BIND(mlp,
              "(Tensor x, Tensor[] weights, Tensor?[] biases, Tensor?[] alphas, int[] activations, float[] slopes, "
              "bool allow_tf32, bool keep, int forced=0) -> Tensor[]");
FUSEDOPS_BIND(mlp_backward,
              "(Tensor grad, Tensor?[] inputs, Tensor?[] saved, Tensor[] weights, Tensor?[] alphas, int[] activations, "
              "float[] slopes, int[] bias_dtypes, bool[] wants_alphas, bool wants_x, bool allow_tf32, bool "
              "is_forced=False) -> Tensor[]");

}  // namespace
}  // namespace fusedops::binding

#endif
