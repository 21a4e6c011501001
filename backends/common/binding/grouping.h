// The arguments that every grouped product has, as the ABI wants them.
#pragma once

#include <optional>

#include "predicates.h"

namespace fusedops::binding {

// A gather from no rows reads nothing, but null would mean no operand.
inline Matrix grouped_rows(const Tensor& a, const Tensor& offsets) {
  return {a.data ? a.data : offsets.data, 0, a.stride(0), a.stride(1), *a.dtype};
}

// From None, [N] or [G, N]; nothing for any other tensor.
inline std::optional<Vector> grouped_bias(const Tensor& bias, const Tensor& a, int64_t groups, int64_t n) {
  if (!bias) return Vector{};
  if (!is_term(bias, a) || !(has_sizes(bias, {n}) || has_sizes(bias, {groups, n}))) return {};
  return Vector{bias.data, bias.stride(-1), broadcast_stride(bias, 1), *bias.dtype};
}

inline MatmulExtension grouping_of(const Tensor& a, const Tensor& offsets, const Tensor& row_index) {
  return {{},
          nullptr,
          static_cast<const int32_t*>(offsets.data),
          static_cast<int32_t>(offsets.size(0)),
          static_cast<const int64_t*>(row_index.data),
          a.size(0)};
}

}  // namespace fusedops::binding
