// tanh, sigmoid and add: broadcasting, type promotion and the result's memory format.
#include <algorithm>

#include "../elementwise_abi.h"
#include "binding.h"

namespace fusedops::binding {
namespace {

// Strides for a dense result whose axes lie in the inputs' order. As in PyTorch, x has the first say, and an axis that
// an input broadcasts along gives that input none.
Dims strides_like(const Dims& sizes, const Dims& x, const Dims& y) {
  const auto compare = [&](int64_t inner, int64_t outer) {
    for (const Dims* input : {&x, &y}) {
      const int64_t inner_stride = (*input)[inner], outer_stride = (*input)[outer];
      if (inner_stride == 0 || outer_stride == 0) continue;
      if (inner_stride != outer_stride) return inner_stride > outer_stride ? 1 : -1;
      if (sizes[inner] > sizes[outer]) return 1;
    }
    return 0;
  };
  Dims order;  // innermost first
  for (int64_t axis = sizes.count - 1; axis >= 0; --axis) order.push_back(axis);
  for (int64_t next = 1; next < order.count; ++next) {
    for (int64_t moving = next, other = next - 1; other >= 0; --other) {
      const int misplaced = compare(order[other], order[moving]);
      if (misplaced < 0) break;
      if (misplaced > 0) std::swap(order[other], order[std::exchange(moving, other)]);
    }
  }
  Dims strides = sizes;
  for (int64_t i = 0, stride = 1; i < order.count; ++i) {
    strides[order[i]] = stride;
    stride *= std::max<int64_t>(sizes[order[i]], 1);
  }
  return strides;
}

// `y` is for kAdd alone. Without it, that op adds `scalar`.
Tensor compute(ElementwiseOp op, const Tensor& x, const Tensor& y = {}, double scalar = 0) {
  if (!x.dtype || !x.usable_on(x.device) || (y && !(y.dtype && y.usable_on(x.device)))) return {};
  if (y && op != ElementwiseOp::kAdd) return {};

  // A tensor with no axes does not take part in promotion, unless the other has none either.
  const bool swapped = y && x.dim == 0 && y.dim > 0;
  const Tensor &first = swapped ? y : x, &second = swapped ? x : y;
  if (op == ElementwiseOp::kAdd && (!second || (second.dim == 0 && first.dim > 0))) op = ElementwiseOp::kAddScalar;
  const DType dtype = op == ElementwiseOp::kAdd && first.dtype != second.dtype ? DType::kFloat32 : *first.dtype;

  Dims sizes, first_strides, second_strides;
  for (int64_t axis = -std::max(first.dim, second.dim); axis < 0; ++axis) {
    const int64_t left = -axis <= first.dim ? first.size(axis) : 1, right = -axis <= second.dim ? second.size(axis) : 1;
    if (left != right && left != 1 && right != 1) return {};
    sizes.push_back(left == 1 ? right : left);
    first_strides.push_back(-axis <= first.dim && left == sizes[sizes.count - 1] ? first.stride(axis) : 0);
    second_strides.push_back(-axis <= second.dim && right == sizes[sizes.count - 1] ? second.stride(axis) : 0);
  }

  const Call call(x.device);
  Tensor out = call.empty(sizes, strides_like(sizes, first_strides, second_strides), dtype);
  if (out.numel() == 0) return out;
  const ElementwiseProblem problem{op,
                                   static_cast<int32_t>(sizes.count),
                                   sizes.values,
                                   {out.data, out.strides, dtype},
                                   {first.data, first_strides.values, *first.dtype},
                                   {second.data, second_strides.values, second.dtype.value_or(dtype)},
                                   static_cast<float>(scalar)};
  call.check(fusedops_elementwise(&problem, call.context()));
  return out;
}

Tensor elementwise(const Tensor& x, int64_t op, const OptionalTensor& y, double scalar) {
  if (op < 0 || op > static_cast<int64_t>(ElementwiseOp::kAdd)) return {};
  return compute(static_cast<ElementwiseOp>(op), x, y, scalar);
}

// The usual calls. Each argument that Python passes costs time.
Tensor tanh_shortcut(const Tensor& x) { return compute(ElementwiseOp::kTanh, x); }
Tensor sigmoid_shortcut(const Tensor& x) { return compute(ElementwiseOp::kSigmoid, x); }
Tensor add_shortcut(const Tensor& x, const Tensor& y) { return compute(ElementwiseOp::kAdd, x, y); }

FUSEDOPS_BIND(elementwise, "(Tensor x, int op, Tensor? y, float scalar) -> Tensor?");
FUSEDOPS_BIND(tanh_shortcut, "(Tensor x) -> Tensor?");
FUSEDOPS_BIND(sigmoid_shortcut, "(Tensor x) -> Tensor?");
FUSEDOPS_BIND(add_shortcut, "(Tensor x, Tensor y) -> Tensor?");

}  // namespace
}  // namespace fusedops::binding
