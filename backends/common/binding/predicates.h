// Questions that the ops ask of their tensors.
#pragma once

#include <algorithm>

#include "binding.h"

namespace fusedops::binding {

inline bool is_operand(const Tensor& tensor, const Tensor& a) {
  return a.dtype && tensor.dtype == a.dtype && tensor.usable_on(a.device);
}

inline bool is_term(const Tensor& tensor, const Tensor& a) {
  return is_operand(tensor, a) || (tensor.dtype == DType::kFloat32 && tensor.usable_on(a.device));
}

inline bool has_sizes(const Tensor& tensor, const Dims& sizes) {
  return std::equal(tensor.sizes, tensor.sizes + tensor.dim, sizes.values, sizes.values + sizes.count);
}

inline bool broadcasts_to(const Tensor& tensor, const Dims& sizes) {
  if (tensor.dim > sizes.count) return false;
  for (int64_t axis = -tensor.dim; axis < 0; ++axis) {
    if (tensor.size(axis) != 1 && tensor.size(axis) != sizes[sizes.count + axis]) return false;
  }
  return true;
}

// `model` must be usable.
inline bool is_like(const Tensor& tensor, const Tensor& model) {
  return is_operand(tensor, model) && has_sizes(tensor, {model.sizes, model.dim});
}

inline bool is_contiguous(const Tensor& tensor) {
  bool answer = false;
  aoti_torch_is_contiguous(tensor.handle(), &answer);
  return answer;
}

inline bool is_index(const Tensor& tensor, int32_t scalar_type, Device device) {
  return tensor.scalar_type == scalar_type && tensor.usable_on(device) && tensor.dim == 1 && is_contiguous(tensor);
}

}  // namespace fusedops::binding
