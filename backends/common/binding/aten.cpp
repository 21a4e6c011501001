// What ops.enable() runs in place of aten's float32 mm, addmm, bmm, baddbmm and _addmm_activation.
#if defined(FUSEDOPS_CUDA) || defined(FUSEDOPS_HOST)
#include <atomic>
#include <cmath>
#include <cstdio>
#include <map>
#include <mutex>
#include <string>

#include "../library_plan.h"
#include "folding.h"
#include "predicates.h"

namespace fusedops::binding {
namespace {

bool is_float32_on(const Tensor& tensor, Device device) {
  return tensor.dtype == DType::kFloat32 && tensor.usable_on(device);
}

// The tensor as a batch of [rows, cols] matrices. An axis of one element gets the stride that a dense matrix has.
Matrix matrix_of(const Tensor& tensor, int64_t rows, int64_t cols) {
  Folding<1> folding;
  folding.batch.strides = {broadcast_stride(tensor, 2)};
  folding.rows = {rows, {broadcast_stride(tensor, 1)}};
  return folding.matrix(0, tensor, cols);
}

const char* end_of(const Tensor& tensor) {
  int64_t last = 0;
  for (int64_t axis = 0; axis < tensor.dim; ++axis) last += (tensor.sizes[axis] - 1) * tensor.strides[axis];
  return static_cast<const char*>(tensor.data) + (last + 1) * sizeof(float);
}

bool overlap(const Tensor& x, const Tensor& y) { return y && x.data < end_of(y) && y.data < end_of(x); }

// Whether the tensor has these strides, on every axis that has more than one element.
bool has_strides(const Tensor& tensor, const Dims& strides) {
  for (int64_t axis = 0; axis < tensor.dim; ++axis) {
    if (tensor.sizes[axis] > 1 && tensor.strides[axis] != strides[axis]) return false;
  }
  return true;
}

bool repeats_elements(const Tensor& tensor) {
  for (int64_t axis = 0; axis < tensor.dim; ++axis) {
    if (tensor.sizes[axis] > 1 && tensor.strides[axis] == 0) return true;
  }
  return false;
}

// activation(alpha * (a @ b) + beta * c) for operands with `rank` axes, into `out` if that is given. None, with nothing
// written, for any call that is PyTorch's to serve: one that is wrong, empty, resizes `out`, or is faster there.
Tensor try_product(const Tensor& a, const Tensor& b, const Tensor& c, int64_t rank, Activation activation,
                   bool allow_tf32, double beta, double alpha, const Tensor& out) {
  const Device device = a.device;
  if (!is_float32_on(a, device) || !is_float32_on(b, device) || a.dim != rank || b.dim != rank) return {};
  if (rank < 2 || rank > 3 || a.size(-1) != b.size(-2) || (rank == 3 && a.size(0) != b.size(0))) return {};
  const int64_t m = a.size(-2), n = b.size(-1), k = a.size(-1);
  const Dims sizes = rank == 2 ? Dims{m, n} : Dims{a.size(0), m, n};
  if (a.numel() == 0 || b.numel() == 0) return {};
  if (c && !(is_float32_on(c, device) && broadcasts_to(c, sizes))) return {};
  if (out && !(is_float32_on(out, device) && has_sizes(out, sizes) && !repeats_elements(out))) return {};
  // With a zero alpha, BLAS does not read a and b.
  if (!std::isnormal(static_cast<float>(alpha)) || !std::isfinite(static_cast<float>(beta))) return {};

  const Call call(device);
  const bool writes_out = out && !overlap(out, a) && !overlap(out, b) && !overlap(out, c) &&
                          (has_strides(out, dense_strides(sizes)) || has_strides(out, dense_strides(sizes, true)));

  MatmulProblem problem = {rank == 3 ? a.size(0) : 1, m, n, k, matrix_of(a, m, k), matrix_of(b, k, n)};
  problem.allow_tf32 = allow_tf32;
  Epilogue& epilogue = problem.epilogue;
  epilogue.activation = activation;
  epilogue.scale = alpha;
  epilogue.beta = beta;
  epilogue.out = writes_out ? matrix_of(out, m, n) : Matrix{nullptr, m * n, n, 1, DType::kFloat32};
  if (c && beta == 1 && c.dim == 1 && c.size(0) == n) {
    epilogue.bias = {c.data, c.stride(0), 0, DType::kFloat32};
  } else if (c && static_cast<float>(beta) != 0) {
    epilogue.c = matrix_of(c, m, n);
  }
  bool wins;
  call.check(fusedops_matmul_wins(&problem, call.context(), &wins));
  if (!wins) return {};
  Tensor result = writes_out ? Tensor() : call.empty(sizes, dense_strides(sizes), DType::kFloat32);
  if (result) epilogue.out.data = result.data;
  call.check(fusedops_matmul(&problem, call.context()));
  if (!out) return result;
  if (result)
    call.check(aoti_torch_copy_(out.handle(), result.handle(), 0) ? "torch failed to copy into out" : nullptr);
  AtenTensorHandle same;
  aoti_torch_new_tensor_handle(out.handle(), &same);
  return Tensor(same);
}

// The calls of one op that met one fate, for `python -m ops run`.
struct Tally {
  int64_t calls = 0;
  double flop = 0, most_flop = -1;  // of all calls, and of one
  std::string largest;              // that call's sizes: [batch x] M x K x N
};

std::atomic<bool> is_counting;
std::mutex census_mutex;
std::map<std::string, Tally> census;

std::string fate_of(const Tensor& a, bool is_empty, bool was_taken) {
  if (was_taken) return "taken";
  if (a.dtype == DType::kFloat32) return is_empty ? "empty" : "no win expected";
  if (a.dtype) return a.dtype == DType::kFloat16 ? "float16" : "bfloat16";
  return a.scalar_type == aoti_torch_dtype_float64() ? "float64" : "complex or integer";
}

void count(const char* op, const Tensor& a, const Tensor& b, bool was_taken) {
  const int64_t n = b.dim ? b.size(-1) : 1;
  const double flop = 2.0 * a.numel() * n;
  const std::lock_guard lock(census_mutex);
  Tally& tally = census[fate_of(a, flop == 0, was_taken) + "\t" + op];
  tally.calls += 1;
  tally.flop += flop;
  if (flop <= tally.most_flop) return;
  tally.most_flop = flop;
  tally.largest.clear();
  for (int64_t axis = 0; axis < a.dim; ++axis) tally.largest += std::to_string(a.size(axis)) + "x";
  tally.largest += std::to_string(n);
}

// The options have aten's names. An op that `activates` applies ReLU or GELU.
Tensor aten_product(const Tensor& a, const Tensor& b, const OptionalTensor& c, int64_t rank, bool activates,
                    bool allow_tf32, double beta, double alpha, bool use_gelu, const OptionalTensor& out) {
  const Activation gelu = a.device.index < 0 ? Activation::kGelu : Activation::kGeluTanh;  // as in PyTorch's kernels
  const Activation activation = !activates ? Activation::kNone : use_gelu ? gelu : Activation::kRelu;
  Tensor result;
  try {
    result = try_product(a, b, c, rank, activation, allow_tf32, beta, alpha, out);
  } catch (const OutOfMemory&) {  // PyTorch needs no scratch memory
  }
  if (is_counting) {
    const char* op = activates ? "_addmm_activation" : rank == 2 ? (c ? "addmm" : "mm") : (c ? "baddbmm" : "bmm");
    count(op, a, b, bool(result));
  }
  return result;
}

FUSEDOPS_BIND(aten_product,
              "(Tensor a, Tensor b, Tensor? c, int rank, bool activates, bool allow_tf32, float beta=1.0, "
              "float alpha=1.0, bool use_gelu=False, Tensor? out=None) -> Tensor?");

}  // namespace

// A line for each tally since the last call: fate, op, calls, FLOP and largest sizes, with tabs between.
FUSEDOPS_EXPORT const char* fusedops_take_census(bool goes_on_counting) {
  thread_local std::string text;
  text.clear();
  const std::lock_guard lock(census_mutex);
  for (const auto& [key, tally] : std::exchange(census, {})) {
    char numbers[96];
    std::snprintf(numbers, sizeof numbers, "\t%lld\t%.0f\t", static_cast<long long>(tally.calls), tally.flop);
    text += key + numbers + tally.largest + "\n";
  }
  is_counting = goes_on_counting;
  return text.c_str();
}

}  // namespace fusedops::binding
#endif
