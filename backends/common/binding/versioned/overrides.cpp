// ops.enable()'s kernels for aten's products. Each offers a call to the private op aten_product, and gives what that
// declines to the kernel that it replaced.
#include <mutex>
#include <sstream>

#include "versioned.h"

namespace fusedops::versioned {
namespace {

// One overload of aten's. Its arguments are [c,] a and b, and then options.
struct Overload {
  Overload(const c10::OperatorHandle& handle, c10::DispatchKey key)
      : op(handle), theirs(op.getComputedKernelForDispatchKey(key)) {}

  std::optional<int> place_of(const char* argument) const { return op.schema().argumentIndexWithName(argument); }

  c10::OperatorHandle op;
  c10::SafeKernelFunction theirs;
  std::optional<int> beta = place_of("beta"), alpha = place_of("alpha"), use_gelu = place_of("use_gelu");
  std::optional<int> out = op.schema().name().back() == '_' ? 0 : place_of("out");
  int a = beta ? 1 : 0;
  int64_t rank = op.schema().name().find("bmm") == std::string::npos ? 2 : 3;
};

struct Overrides {
  // Whether the device's backend is ready. Python knows, and prepares it when first asked.
  bool serves(c10::Device device) {
    std::atomic<int>& answer = answers[static_cast<uint8_t>(device.index())];
    if (!answer) answer = prepare.typed<bool(c10::Device)>().call(device) ? 1 : -1;
    return answer > 0;
  }

  c10::OperatorHandle product, prepare;
  bool offers_every_dtype;
  std::vector<Overload> overloads;
  std::atomic<int> answers[256] = {};
};

// A call holds on to its overrides, which another thread may replace. None of these is destroyed at exit.
std::mutex& mutex = *new std::mutex;
std::shared_ptr<Overrides>& latest = *new std::shared_ptr<Overrides>;
torch::Library* registrations;

std::shared_ptr<Overrides> current_overrides() {
  const std::lock_guard lock(mutex);
  return latest;
}

// Newer versions of torch have no named tensors.
template <typename Tensor>
bool has_names(const Tensor& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  return false;
}

// None if the call is declined.
c10::IValue try_ours(Overrides& overrides, const Overload& overload, c10::ArrayRef<c10::IValue> arguments) {
  const at::Tensor& a = arguments[overload.a].toTensor();
  if (a.scalar_type() != at::kFloat && !overrides.offers_every_dtype) return {};
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor() && has_names(argument.toTensor())) return {};
  }
  const auto given = [&](std::optional<int> place, c10::IValue absent) { return place ? arguments[*place] : absent; };
  const c10::IValue beta = given(overload.beta, 1.0), alpha = given(overload.alpha, 1.0);
  const auto is_real = [](const c10::IValue& number) { return number.isDouble() || number.isInt(); };
  if (!is_real(beta) || !is_real(alpha) || !overrides.serves(a.device())) return {};

  return call(overrides.product, a, arguments[overload.a + 1], overload.a ? arguments[0] : c10::IValue(), overload.rank,
              overload.use_gelu.has_value(), allows_tf32(), beta.toScalar().toDouble(), alpha.toScalar().toDouble(),
              given(overload.use_gelu, false), given(overload.out, {}))[0];
}

void override_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const std::shared_ptr<Overrides> overrides = current_overrides();
  const Overload& overload = *std::find_if(overrides->overloads.begin(), overrides->overloads.end(),
                                           [&](const Overload& each) { return each.op == op; });
  const size_t count = op.schema().arguments().size();
  c10::IValue result = try_ours(*overrides, overload, torch::jit::last(*stack, count));
  if (result.isNone()) return overload.theirs.callBoxed(op, keys, stack);
  torch::jit::drop(*stack, count);
  stack->push_back(std::move(result));
}

// PyTorch warns of the first override in a process.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

// `names` are aten's overloads, with spaces between. `product_op` is the backend's aten_product.
FUSEDOPS_EXPORT void fusedops_install_overrides(const char* names, const char* dispatch_key, const char* product_op,
                                                bool offers_every_dtype) {
  const c10::DispatchKey key = c10::parseDispatchKey(dispatch_key);
  const c10::OperatorHandle prepare = find_op("fusedops::prepare_device");
  std::shared_ptr<Overrides> overrides(new Overrides{find_op(product_op), prepare, offers_every_dtype});
  std::istringstream list(names);
  for (std::string name; list >> name;) overrides->overloads.emplace_back(find_op(name), key);
  {
    const std::lock_guard lock(mutex);
    latest = overrides;
  }

  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  registrations = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  for (const Overload& overload : overrides->overloads) {
    const std::string name = toString(overload.op.operator_name());
    registrations->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&override_kernel>());
  }
}

FUSEDOPS_EXPORT void fusedops_remove_overrides() { delete std::exchange(registrations, nullptr); }

}  // namespace fusedops::versioned
