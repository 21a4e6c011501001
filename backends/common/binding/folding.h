// Folds the leading axes of several tensors into the one batch axis and the rows that kernels know.
#pragma once

#include <algorithm>

#include "binding.h"

namespace fusedops::binding {

// A tensor's stride along the axis `from_end` places before its last one, as it broadcasts.
inline int64_t broadcast_stride(const Tensor& tensor, int64_t from_end) {
  return from_end < tensor.dim && tensor.size(-1 - from_end) != 1 ? tensor.stride(-1 - from_end) : 0;
}

// Axes are added from the outermost on, each with a stride for every operand.
template <size_t kOperands>
class Folding {
 public:
  using Strides = std::array<int64_t, kOperands>;
  struct Axis {
    int64_t size = 1;
    Strides strides = {};
  };

  void add(int64_t size, const Strides& strides) {
    if (size == 1) return;
    const auto continues = [size](int64_t outer, int64_t inner) { return outer == inner * size; };
    if (count_ > 0 && std::equal(rows.strides.begin(), rows.strides.end(), strides.begin(), continues)) {
      rows = {rows.size * size, strides};
    } else {
      start_axis({size, strides});
    }
  }

  // Adds an axis that merges with no other.
  void start_axis(const Axis& axis) {
    batch = std::exchange(rows, axis);
    ++count_;
  }

  // How many axes are left; `batch` and `rows` are the last two.
  int count() const { return count_; }

  // Operand number `operand`, whose last axis broadcasts to `cols` columns.
  Matrix matrix(size_t operand, const Tensor& tensor, int64_t cols) const {
    if (!tensor) return {};
    // An axis of one element may have any stride: give it that of a dense matrix.
    const int64_t col_stride = cols > 1 ? broadcast_stride(tensor, 0) : 1;
    const int64_t row_stride = rows.size > 1 ? rows.strides[operand] : col_stride > 1 ? 1 : cols;
    return {tensor.data, batch.strides[operand], row_stride, col_stride, *tensor.dtype};
  }

  Axis batch, rows;

 private:
  int count_ = 0;
};

}  // namespace fusedops::binding
