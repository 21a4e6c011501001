// The usual layer's node in autograd's graph. Its usual backward pass is one call of the binding, with no Python; any
// other goes to fusedops::layer_backward, in ops/_matmul/bypass.py.
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/custom_function.h>

#include "../../backward_abi.h"
#include "versioned.h"

namespace fusedops::versioned {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using OptionalTensor = std::optional<Tensor>;

OptionalTensor if_defined(const Tensor& tensor) { return tensor.defined() ? OptionalTensor(tensor) : std::nullopt; }
Tensor as_tensor(const c10::IValue& value) { return value.isNone() ? Tensor() : value.toTensor(); }

// Whether the binding may have it: no mode, transform, subclass or tangent is concerned.
bool is_plain(const Tensor& tensor) {
  return !tensor.defined() || (!at::isTensorSubclassLike(tensor) && tensor.layout() == at::kStrided &&
                               !tensor.is_nested() && !tensor._fw_grad(0).defined());
}

bool is_transposed(const Tensor& tensor) {
  return tensor.dim() > 1 && tensor.stride(-1) != 1 && tensor.stride(-2) == 1;
}

int64_t code_of(at::ScalarType type) {
  return int64_t(type == at::kHalf ? DType::kFloat16 : type == at::kBFloat16 ? DType::kBFloat16 : DType::kFloat32);
}

// A product that has been computed.
struct Call {
  std::string backend, caller;  // the namespace of the private ops, and the name in error messages
  int64_t activation;
  double slope;
  Tensor out, z;
};

// As `explained` in ops/_native/backends.py.
template <typename... Arguments>
Stack call_binding(const std::string& name, const std::string& caller, const Tensor& first, Arguments&&... others) {
  try {
    return call(find_op(name), first, std::forward<Arguments>(others)...);
  } catch (const std::runtime_error& error) {
    const bool is_out_of_memory = std::string_view(error.what()).starts_with("out of memory");
    TORCH_CHECK_WITH(OutOfMemoryError, !is_out_of_memory, caller, ": ", first.device(), " is ", error.what());
    throw;
  }
}

struct FusedMatmul : torch::autograd::Function<FusedMatmul> {
  // An operand is saved only for the other's gradient. z is a result so that second derivatives reach it.
  static variable_list forward(AutogradContext* ctx, const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                               const OptionalTensor& alpha, const Call& done) {
    const bool is_linear = Activation(done.activation) == Activation::kNone;
    const Tensor none, &saved = done.z.defined() ? done.z : is_linear ? none : done.out;
    ctx->save_for_backward({b.requires_grad() ? a : none, a.requires_grad() ? b : none, alpha.value_or(none), saved});
    ctx->set_materialize_grads(false);
    ctx->saved_data = {{"backend", done.backend},
                       {"caller", done.caller},
                       {"activation", done.activation},
                       {"slope", done.slope},
                       {"dtype", code_of(a.scalar_type())},
                       {"bias_dtype", bias ? code_of(bias->scalar_type()) : -1},
                       {"a_shape", a.sizes()},
                       {"b_shape", b.sizes()},
                       {"a_is_transposed", is_transposed(a)},
                       {"b_is_transposed", is_transposed(b)}};
    return done.z.defined() ? variable_list{done.out, done.z} : variable_list{done.out};
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    auto& data = ctx->saved_data;
    const variable_list saved = ctx->get_saved_variables();
    const Tensor &grad = grads[0], grad_z = grads.size() > 1 ? grads[1] : Tensor();
    if (!grad.defined() && !grad_z.defined()) return variable_list(5);

    // Only the tensors that were given have an edge.
    const bool has_bias = data["bias_dtype"].toInt() >= 0;
    const bool wants_a = ctx->needs_input_grad(0), wants_b = ctx->needs_input_grad(1);
    const bool wants_bias = has_bias && ctx->needs_input_grad(2);
    const bool wants_alpha = saved[2].defined() && ctx->needs_input_grad(2 + has_bias);
    const OptionalTensor a = wants_b ? if_defined(saved[0]) : std::nullopt, alpha = if_defined(saved[2]);
    const OptionalTensor b = wants_a ? if_defined(saved[1]) : std::nullopt, z = if_defined(saved[3]);
    const c10::IValue bias_dtype = wants_bias ? data["bias_dtype"] : c10::IValue(-1);

    const bool is_usual = (wants_a || wants_b) && data["b_shape"].toListRef().size() == 2 && !grad_z.defined() &&
                          !at::GradMode::is_enabled() && is_plain(grad) && std::ranges::all_of(saved, is_plain);
    Stack found(4);
    if (is_usual) {
      found = call_binding(data["backend"].toStringRef() + "::matmul_backward", data["caller"].toStringRef(), grad, a,
                           b, alpha, z, data["activation"], data["slope"], 1.0, bias_dtype, wants_alpha,
                           data["a_is_transposed"], data["b_is_transposed"], allows_tf32());
    }
    if (found[0].isNone() && found[1].isNone()) {
      found = call(find_op("fusedops::layer_backward"), if_defined(grad), if_defined(grad_z), a, b, alpha, z,
                   data["activation"], data["slope"], data["caller"], data["dtype"], bias_dtype, wants_alpha,
                   data["a_shape"], data["a_is_transposed"], data["b_shape"], data["b_is_transposed"]);
    }
    return {as_tensor(found[0]), as_tensor(found[1]), as_tensor(found[2]), as_tensor(found[3]), Tensor()};
  }
};

// activation(a @ b + bias), with its node; None for what the binding refuses.
OptionalTensor record(const Tensor& a, const Tensor& b, const OptionalTensor& bias, const OptionalTensor& alpha,
                      int64_t activation, double slope, bool float32_out, std::string caller, std::string backend) {
  for (const Tensor& tensor : {a, b, bias.value_or(a), alpha.value_or(a)}) {
    if (!is_plain(tensor)) return {};
  }
  Stack results;
  {
    const at::NoGradGuard no_grad;  // the dispatcher may resolve a lazy negation
    results = call_binding(backend + "::matmul", caller, a, b, bias, alpha, OptionalTensor(), activation, slope, 1.0,
                           1.0, float32_out, false, allows_tf32(), needs_preactivation(Activation(activation)));
  }
  if (results[0].isNone()) return {};
  const Call done{std::move(backend),    std::move(caller),    activation, slope,
                  as_tensor(results[0]), as_tensor(results[1])};
  return FusedMatmul::apply(a, b, bias, alpha, done)[0];
}

}  // namespace

TORCH_LIBRARY(fusedops_versioned, library) { library.def("record", record); }

}  // namespace fusedops::versioned
