// Gated and grouped products, and the parts of their backward passes that no dense product covers.
#include "../gradients_abi.h"
#include "folding.h"
#include "grouping.h"

namespace fusedops::binding {
namespace {

// The last two or three axes.
Matrix matrix_of(const Tensor& tensor) {
  if (!tensor) return {};
  return {tensor.data, broadcast_stride(tensor, 2), tensor.stride(-2), tensor.stride(-1), *tensor.dtype};
}

// The result; and, if they are to be kept for the backward pass, z and the up product. `problem` lacks only its output.
class Products {
 public:
  Products(const Call& call, const Dims& sizes, DType dtype, bool gated, bool keep) : call_(call) {
    for (int i = 0; i <= (keep ? 1 + gated : 0); ++i) results[i] = call.empty(sizes, dense_strides(sizes), dtype);
  }

  void run(MatmulProblem problem, MatmulExtension extension) const {
    if (results[0].numel() == 0) return;
    problem.epilogue.scale = 1;
    problem.epilogue.out = {results[0].data, problem.m * problem.n, problem.n, 1, *results[0].dtype};
    problem.epilogue.preactivation = results[1].data;
    extension.up_product = results[2].data;
    call_.check(fusedops_matmul_extended(&problem, &extension, call_.context()));
  }

  std::array<Tensor, 3> results;

 private:
  const Call& call_;
};

// a is [..., K] with b [K, N], or [B, M, K] with b [B, K, N].
std::array<Tensor, 3> gated_matmul(const Tensor& a, const Tensor& b, const Tensor& b_up, bool float32_out,
                                   bool allow_tf32, bool keep) {
  if (!is_operand(a, a) || !is_operand(b, a) || !is_like(b_up, b) || a.dim < 1) return {};
  const bool batched = b.dim == 3 && a.dim == 3 && a.size(0) == b.size(0);
  if ((b.dim != 2 && !batched) || a.size(-1) != b.size(-2)) return {};
  const Call call(a.device);
  Dims sizes(a.sizes, a.dim);
  Folding<1> folding;
  for (int64_t axis = 0; axis < a.dim - 1; ++axis) {
    if (batched) {
      folding.start_axis({a.size(axis), {a.stride(axis)}});
    } else {
      folding.add(a.size(axis), {a.stride(axis)});
    }
  }
  if (folding.count() > 2) {
    return gated_matmul(call.copy(a, sizes, dense_strides(sizes)), b, b_up, float32_out, allow_tf32, keep);
  }
  const int64_t k = a.size(-1), n = sizes[a.dim - 1] = b.size(-1);
  Products products(call, sizes, float32_out ? DType::kFloat32 : *a.dtype, /*gated=*/true, keep);
  products.run({folding.batch.size,
                folding.rows.size,
                n,
                k,
                folding.matrix(0, a, k),
                matrix_of(b),
                {Activation::kSilu},
                allow_tf32},
               {matrix_of(b_up)});
  return std::move(products.results);
}

// The usual call. Each argument that Python passes costs time.
Tensor gated_shortcut(const Tensor& a, const Tensor& b, const Tensor& b_up, bool allow_tf32) {
  return std::move(gated_matmul(a, b, b_up, false, allow_tf32, false)[0]);
}

FUSEDOPS_BIND(gated_shortcut, "(Tensor a, Tensor b, Tensor b_up, bool allow_tf32) -> Tensor?");
FUSEDOPS_BIND(gated_matmul,
              "(Tensor a, Tensor b, Tensor b_up, bool float32_out, bool allow_tf32, bool keep) "
              "-> (Tensor?, Tensor?, Tensor?)");

#ifdef FUSEDOPS_CUDA

// bias is [N] or [G, N].
std::array<Tensor, 3> grouped_matmul(const Tensor& a, const Tensor& b, const Tensor& offsets,
                                     const OptionalTensor& bias, const OptionalTensor& b_up,
                                     const OptionalTensor& row_index, int64_t activation, bool float32_out,
                                     bool allow_tf32, bool keep) {
  const Device device = a.device;
  if (!is_operand(a, a) || !is_operand(b, a) || a.dim != 2 || b.dim != 3 || a.size(1) != b.size(1)) return {};
  const int64_t groups = b.size(0), n = b.size(2);
  if (!is_index(offsets, aoti_torch_dtype_int32(), device) || offsets.size(0) != groups) return {};
  if (groups < 1 || groups > INT32_MAX || (b_up && !is_like(b_up, b))) return {};
  if (row_index && !is_index(row_index, aoti_torch_dtype_int64(), device)) return {};
  const auto bias_vector = grouped_bias(bias, a, groups, n);
  if (!bias_vector) return {};
  MatmulProblem problem{1, (row_index ? row_index : a).size(0), n, a.size(1), grouped_rows(a, offsets), matrix_of(b)};
  problem.epilogue.activation = static_cast<Activation>(activation);
  problem.epilogue.bias = *bias_vector;
  problem.allow_tf32 = allow_tf32;
  MatmulExtension extension = grouping_of(a, offsets, row_index);
  extension.b_up = matrix_of(b_up);
  const Call call(device);
  Products products(call, {problem.m, n}, float32_out ? DType::kFloat32 : *a.dtype, bool(b_up), keep);
  products.run(problem, extension);
  return std::move(products.results);
}

Tensor grouped_outer(const Tensor& left, const Tensor& right, const Tensor& offsets, bool float32_out,
                     bool allow_tf32) {
  if (!is_operand(left, left) || !is_operand(right, left) || left.dim != 2 || right.dim != 2) return {};
  if (left.size(0) != right.size(0) || !is_index(offsets, aoti_torch_dtype_int32(), left.device)) return {};
  const Call call(left.device);
  const Dims sizes{offsets.size(0), left.size(1), right.size(1)};
  Tensor out = call.empty(sizes, dense_strides(sizes), float32_out ? DType::kFloat32 : *left.dtype);
  if (out.numel() == 0) return out;
  MatmulProblem problem{sizes[0], sizes[1], sizes[2], left.size(0), matrix_of(left), matrix_of(right)};
  std::swap(problem.a.row_stride, problem.a.col_stride);
  problem.epilogue = {Activation::kNone, /*scale=*/1};
  problem.epilogue.out = matrix_of(out);
  problem.allow_tf32 = allow_tf32;
  call.check(fusedops_grouped_outer(&problem, static_cast<const int32_t*>(offsets.data), call.context()));
  return out;
}

std::array<Tensor, 2> gate_backward(const Tensor& grad, const Tensor& z, const Tensor& up, int64_t activation) {
  if (!is_operand(grad, grad) || !is_like(z, grad) || !is_like(up, grad)) return {};
  const Dims sizes(grad.sizes, grad.dim), strides = dense_strides(sizes);
  if (!is_contiguous(grad) || !is_contiguous(z) || !is_contiguous(up)) return {};
  const Call call(grad.device);
  std::array<Tensor, 2> results = {call.empty(sizes, strides, *grad.dtype), call.empty(sizes, strides, *grad.dtype)};
  const GateBackwardProblem problem{grad.numel(),    *grad.dtype,    static_cast<Activation>(activation),
                                    grad.data,       z.data,         up.data,
                                    results[0].data, results[1].data};
  if (problem.count) call.check(fusedops_gate_backward(&problem, call.context()));
  return results;
}

FUSEDOPS_BIND(grouped_matmul,
              "(Tensor a, Tensor b, Tensor offsets, Tensor? bias, Tensor? b_up, Tensor? row_index, int activation, "
              "bool float32_out, bool allow_tf32, bool keep) -> (Tensor?, Tensor?, Tensor?)");
FUSEDOPS_BIND(grouped_outer,
              "(Tensor left, Tensor right, Tensor offsets, bool float32_out, bool allow_tf32) -> Tensor?");
FUSEDOPS_BIND(gate_backward, "(Tensor grad, Tensor z, Tensor up, int activation) -> (Tensor?, Tensor?)");

#endif

}  // namespace
}  // namespace fusedops::binding
