// The dense product: checks, the result's shape, and folding the leading axes.
#include "matmul.h"

#include "folding.h"
#include "predicates.h"

namespace fusedops::binding {
namespace {

enum Operand { kA, kB, kC, kOut, kOperands };

// The sizes of a @ b as torch.matmul gives them; none if the batch axes do not broadcast.
Dims result_sizes(const Tensor& a, const Tensor& b) {
  Dims sizes;
  for (int64_t axis = -std::max(a.dim, b.dim); axis < -2; ++axis) {
    const int64_t left = -axis <= a.dim ? a.size(axis) : 1, right = -axis <= b.dim ? b.size(axis) : 1;
    if (left != right && left != 1 && right != 1) return {};
    sizes.push_back(left == 1 ? right : left);
  }
  if (a.dim > 1) sizes.push_back(a.size(-2));
  sizes.push_back(b.size(-1));
  return sizes;
}

Folding<kOperands> fold(const Tensor& a, const Tensor& b, const Tensor& c, const Tensor& out) {
  Folding<kOperands> folding;
  const int64_t missing_rows = a.dim == 1;  // a vector gives a result with no row axis
  for (int64_t from_end = out.dim - 1; from_end > 0; --from_end) {
    const int64_t operand_axis = from_end + missing_rows;
    folding.add(out.size(-1 - from_end),
                {broadcast_stride(a, operand_axis), operand_axis > 1 ? broadcast_stride(b, operand_axis) : 0,
                 broadcast_stride(c, from_end), broadcast_stride(out, from_end)});
  }
  auto &batch = folding.batch, &rows = folding.rows;
  if (rows.strides[kB] != 0) {
    folding.start_axis({});  // rows share one b, so the last axis was a batch of single rows
  } else if (batch.strides[kB] == 0 && batch.size > rows.size && a.stride(-1) == 1 && out.stride(-1) == 1) {
    std::swap(batch, rows);  // the longer axis fills more of each tile
  }
  return folding;
}

// A copy of `tensor` over the whole batch if its batch axes do not fold into one; otherwise None.
Tensor copy_if_scattered(const Call& call, const Tensor& tensor, const Tensor& out, int64_t batch_axes,
                         int64_t matrix_axes) {
  Folding<1> folding;
  Dims sizes(out.sizes, batch_axes);
  for (int64_t axis = 0; axis < batch_axes; ++axis) {
    folding.add(sizes[axis], {broadcast_stride(tensor, batch_axes - 1 - axis + matrix_axes)});
  }
  if (folding.count() <= 1) return {};
  for (int64_t axis = -matrix_axes; axis < 0; ++axis) sizes.push_back(tensor.size(axis));
  return call.copy(tensor, sizes, dense_strides(sizes, matrix_axes == 2 && tensor.stride(-2) == 1));
}

void launch(const Call& call, const Tensor& a, const Tensor& b, const Tensor& c, const Tensor& out,
            MatmulProblem& problem) {
  const Folding<kOperands> folding = fold(a, b, c, out);
  if (folding.count() > 2) {
    const int64_t matrix_axes = std::min<int64_t>(a.dim, 2), batch_axes = out.dim - matrix_axes;
    const Tensor new_a = copy_if_scattered(call, a, out, batch_axes, 2);
    const Tensor new_b = copy_if_scattered(call, b, out, batch_axes, 2);
    const Tensor new_c = copy_if_scattered(call, c, out, batch_axes, matrix_axes);
    return launch(call, new_a ? new_a : a, new_b ? new_b : b, new_c ? new_c : c, out, problem);
  }
  const int64_t n = b.size(-1), k = b.size(-2);
  problem.batch = folding.batch.size;
  problem.m = folding.rows.size;
  problem.n = n;
  problem.k = k;
  problem.a = folding.matrix(kA, a, k);
  problem.b = {b.data, folding.batch.strides[kB], b.stride(-2), b.stride(-1), *b.dtype};
  problem.epilogue.c = folding.matrix(kC, c, n);
  problem.epilogue.out = folding.matrix(kOut, out, n);
  call.check(fusedops_matmul(&problem, call.context()));
}

}  // namespace

std::array<Tensor, 2> matmul(const Tensor& a, const Tensor& b, const OptionalTensor& bias, const OptionalTensor& alpha,
                             const OptionalTensor& c, int64_t activation, double slope, double scale, double beta,
                             bool float32_out, bool transposed_out, bool allow_tf32, bool keep_preactivation) {
  const Device device = a.device;
  if (!a.dtype || b.dtype != a.dtype || !a.usable_on(device) || !b.usable_on(device)) return {};
  if (a.dim < 1 || b.dim < 2 || a.size(-1) != b.size(-2)) return {};
  const Dims sizes = result_sizes(a, b);
  const auto bias_vector = column_vector(bias, b.size(-1), *a.dtype, device, /*may_repeat=*/false);
  const auto alpha_vector = column_vector(alpha, b.size(-1), *a.dtype, device, /*may_repeat=*/true);
  if (!sizes.count || !bias_vector || !alpha_vector) return {};
  if (c && !(c.usable_on(device) && (c.dtype == a.dtype || c.dtype == DType::kFloat32) && broadcasts_to(c, sizes))) {
    return {};
  }

  const Call call(device);
  const Dims strides = dense_strides(sizes, transposed_out);
  const DType out_dtype = float32_out ? DType::kFloat32 : *a.dtype;
  std::array<Tensor, 2> results = {call.empty(sizes, strides, out_dtype),
                                   keep_preactivation ? call.empty(sizes, strides, out_dtype) : Tensor()};
  if (results[0].numel() == 0) return results;

  MatmulProblem problem = {};
  problem.epilogue.activation = static_cast<Activation>(activation);
  problem.epilogue.scale = scale;
  problem.epilogue.beta = beta;
  problem.epilogue.slope = slope;
  problem.epilogue.bias = *bias_vector;
  problem.epilogue.alpha = *alpha_vector;
  problem.epilogue.preactivation = results[1].data;
  problem.allow_tf32 = allow_tf32 && a.dtype == DType::kFloat32;
  launch(call, a, b, c, results[0], problem);
  return results;
}

// The usual call. Each argument that Python passes costs time.
static Tensor matmul_shortcut(const Tensor& a, const Tensor& b, const OptionalTensor& bias, const OptionalTensor& alpha,
                              int64_t activation, bool allow_tf32, double slope, bool float32_out) {
  return std::move(matmul(a, b, bias, alpha, {}, activation, slope, 1, 1, float32_out, false, allow_tf32, false)[0]);
}

// The same for a weight [N, K], as nn.Linear holds it. Python would take microseconds to transpose it.
static Tensor linear_shortcut(const Tensor& a, Tensor weight, const OptionalTensor& bias, const OptionalTensor& alpha,
                              int64_t activation, bool allow_tf32, double slope, bool float32_out) {
  if (weight.dim != 2) return {};
  int64_t sizes[] = {weight.size(1), weight.size(0)}, strides[] = {weight.stride(1), weight.stride(0)};
  weight.sizes = sizes;  // its handle is out of step now, but a lone matrix is never copied
  weight.strides = strides;
  return matmul_shortcut(a, weight, bias, alpha, activation, allow_tf32, slope, float32_out);
}

FUSEDOPS_BIND(matmul,
              "(Tensor a, Tensor b, Tensor? bias, Tensor? alpha, Tensor? c, int activation, float slope, float scale, "
              "float beta, bool float32_out, bool transposed_out, bool allow_tf32, bool keep_preactivation) "
              "-> (Tensor?, Tensor?)");
#define FUSEDOPS_SHORTCUT_SCHEMA                                                                     \
  "(Tensor a, Tensor b, Tensor? bias, Tensor? alpha=None, int activation=1, bool allow_tf32=False, " \
  "float slope=0.0, bool float32_out=False) -> Tensor?"
FUSEDOPS_BIND(matmul_shortcut, FUSEDOPS_SHORTCUT_SCHEMA);
FUSEDOPS_BIND(linear_shortcut, FUSEDOPS_SHORTCUT_SCHEMA);

}  // namespace fusedops::binding
