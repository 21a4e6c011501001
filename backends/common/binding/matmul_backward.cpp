// The dense product's backward pass: dz and the sums for bias and alpha, then the two products.
#include <stdexcept>

#include "../backward_abi.h"
#include "folding.h"
#include "matmul.h"

namespace fusedops::binding {
namespace {

enum Operand { kGrad, kSaved, kDz, kOperands };

void require_match(bool matches) {
  if (!matches) throw std::invalid_argument("the gradient does not match what the forward pass saved");
}

bool is_gradient(const Tensor& grad) { return grad.dtype && grad.dim > 0 && grad.usable_on(grad.device); }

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

// Returns dz, dbias and dalpha. A negative dtype says that the gradient is not wanted. The rows of a dz that is not
// transposed start `pitch` elements apart.
std::array<Tensor, 3> through_epilogue(const Tensor& grad, const Tensor& saved, const Tensor& alpha, int64_t activation,
                                       double slope, bool transposed, int64_t dz_dtype, int64_t bias_dtype,
                                       bool wants_alpha, int64_t pitch) {
  const Device device = grad.device;
  const bool saved_fits = saved
                              ? saved.usable_on(device) && saved.dtype == grad.dtype &&
                                    std::equal(grad.sizes, grad.sizes + grad.dim, saved.sizes, saved.sizes + saved.dim)
                              : static_cast<Activation>(activation) == Activation::kNone;
  const auto slopes = column_vector(alpha, grad.size(-1), alpha.dtype.value_or(DType::kFloat32), device, true);
  require_match(saved_fits && slopes && (alpha || !wants_alpha));
  require_match(std::max(dz_dtype, bias_dtype) <= static_cast<int64_t>(DType::kFloat32));

  const Call call(device);
  Tensor dz, dbias, dalpha;
  if (dz_dtype >= 0) {
    Dims sizes(grad.sizes, grad.dim), padded = sizes;
    padded[grad.dim - 1] = pitch;
    dz = call.empty(sizes, dense_strides(padded, transposed), static_cast<DType>(dz_dtype));
  }
  if (bias_dtype >= 0) dbias = call.empty({grad.size(-1)}, {1}, static_cast<DType>(bias_dtype));
  if (wants_alpha) dalpha = call.empty(Dims(alpha.sizes, alpha.dim), {1}, slopes->dtype);

  if (grad.numel() == 0) {
    for (const Tensor* sums : {&dbias, &dalpha}) {
      if (*sums && aoti_torch_zero_(sums->handle())) throw std::runtime_error("torch failed to clear a gradient");
    }
  } else if (dz || dbias || dalpha) {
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

std::array<Tensor, 3> epilogue_backward(const Tensor& grad, const OptionalTensor& saved, const OptionalTensor& alpha,
                                        int64_t activation, double slope, bool transposed, int64_t dz_dtype,
                                        int64_t bias_dtype, bool wants_alpha) {
  require_match(is_gradient(grad));
  return through_epilogue(grad, saved, alpha, activation, slope, transposed, dz_dtype, bias_dtype, wants_alpha,
                          grad.size(-1));
}

// `tensor` as one matrix of all its rows, or that matrix's transpose; None if its strides do not allow it.
Tensor stacked_rows(const Tensor& tensor, bool transposed) {
  Folding<1> folding;
  for (int64_t axis = 0; axis < tensor.dim - 1; ++axis) folding.add(tensor.size(axis), {tensor.stride(axis)});
  if (folding.count() > 1) return {};
  const Matrix matrix = folding.matrix(0, tensor, tensor.size(-1));
  int64_t sizes[] = {folding.rows.size, tensor.size(-1)}, strides[] = {matrix.row_stride, matrix.col_stride};
  if (transposed) std::swap(sizes[0], sizes[1]), std::swap(strides[0], strides[1]);
  AtenTensorHandle view;
  require_match(aoti_torch__reinterpret_tensor(tensor.handle(), 2, sizes, strides, 0, &view) == AOTI_TORCH_SUCCESS);
  return Tensor(view);
}

// The whole backward pass in one call, where b is one matrix. `a` is given if db is wanted, and `b` if da is. Returns
// da, db, dbias and dalpha; all None if the rows of `a` do not stack.
std::array<Tensor, 4> matmul_backward(const Tensor& grad, const OptionalTensor& a, const OptionalTensor& b,
                                      const OptionalTensor& alpha, const OptionalTensor& saved, int64_t activation,
                                      double slope, double scale, int64_t bias_dtype, bool wants_alpha,
                                      bool a_transposed, bool b_transposed, bool allow_tf32) {
  const std::optional<DType> dtype = a ? a.dtype : b.dtype;
  require_match(is_gradient(grad) && dtype && (!a || a.dim > 0) && (!b || (b.dim == 2 && b.dtype == dtype)));
  const Tensor a_transpose = a ? stacked_rows(a, true) : Tensor();
  if (a && !a_transpose) return {};

  // With no activation dz is grad itself. Otherwise its rows are aligned, where that wastes little, for the products.
  const bool reuse_grad = !saved && grad.dtype == dtype && grad.stride(-1) == 1 && stacked_rows(grad, false);
  const int64_t n = grad.size(-1), pitch = n < 32 ? n : (n + 7) / 8 * 8;
  auto [new_dz, dbias, dalpha] =
      through_epilogue(grad, saved, alpha, activation, slope, false, reuse_grad ? -1 : static_cast<int64_t>(*dtype),
                       bias_dtype, wants_alpha, pitch);
  const Tensor& dz = reuse_grad ? grad : new_dz;
  const auto product = [&](const Tensor& left, const Tensor& right, bool transposed) {
    auto results = matmul(left, right, {}, {}, {}, 0, 0, scale, 1, false, transposed, allow_tf32, false);
    require_match(static_cast<bool>(results[0]));
    return std::move(results[0]);
  };
  return {b ? product(dz, stacked_rows(b, true), a_transposed) : Tensor(),
          a ? product(a_transpose, stacked_rows(dz, false), b_transposed) : Tensor(), std::move(dbias),
          std::move(dalpha)};
}

FUSEDOPS_BIND(epilogue_backward,
              "(Tensor grad, Tensor? saved, Tensor? alpha, int activation, float slope, bool transposed, int dz_dtype, "
              "int bias_dtype, bool wants_alpha) -> (Tensor?, Tensor?, Tensor?)");
FUSEDOPS_BIND(matmul_backward,
              "(Tensor grad, Tensor? a, Tensor? b, Tensor? alpha, Tensor? saved, int activation, float slope, "
              "float scale, int bias_dtype, bool wants_alpha, bool a_transposed, bool b_transposed, bool allow_tf32) "
              "-> (Tensor?, Tensor?, Tensor?, Tensor?)");

}  // namespace
}  // namespace fusedops::binding
