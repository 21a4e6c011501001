// From an index into the dense output to offsets into the strided inputs.
#pragma once

#include <algorithm>

#include "divisor.cuh"
#include "elementwise_abi.h"

namespace fusedops {

struct Axis {
  WideDivisor size;
  int64_t strides[2];  // of x and y
};

struct Location {
  int64_t offsets[2];  // into x and y
  int64_t column;      // along the first axis
};

constexpr int kMaxRank = 40;  // axes of size 1 are dropped, so more would mean over 2^40 elements

template <int kCapacity>
struct BasicLayout {
  int64_t count;
  int32_t rank;
  bool fits_32_bits;     // every index and offset does
  Axis axes[kCapacity];  // the output's dense axis first

  // The same layout in less room, which the rank must fit.
  template <int kLess>
  BasicLayout<kLess> shortened() const {
    BasicLayout<kLess> result{count, rank, fits_32_bits};
    std::copy_n(axes, rank, result.axes);
    return result;
  }

  template <int kCount>
  __device__ __forceinline__ void locate(const int64_t (&indices)[kCount], Location (&locations)[kCount]) const {
    fits_32_bits ? locate_as<uint32_t>(indices, locations) : locate_as<uint64_t>(indices, locations);
  }

 private:
  template <typename Index, int kCount>
  __device__ __forceinline__ void locate_as(const int64_t (&indices)[kCount], Location (&locations)[kCount]) const {
    Index rest[kCount], columns[kCount], x[kCount] = {}, y[kCount] = {};
    const auto advance = [&](int i, const Axis& axis, Index steps) {
      x[i] += steps * static_cast<Index>(axis.strides[0]);
      y[i] += steps * static_cast<Index>(axis.strides[1]);
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) columns[i] = rest[i] = indices[i];
#pragma unroll 1
    for (int d = 0; d < rank - 1; ++d) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        Index remainder = rest[i];
        rest[i] = axes[d].size.template as<Index>().take(remainder);
        advance(i, axes[d], remainder);
        if (d == 0) columns[i] = remainder;
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      advance(i, axes[rank - 1], rest[i]);
      locations[i] = {{static_cast<int64_t>(x[i]), static_cast<int64_t>(y[i])}, static_cast<int64_t>(columns[i])};
    }
  }
};

using Layout = BasicLayout<kMaxRank>;

// Orders the axes as the output stores them and merges those that both inputs cross evenly. False if too many remain.
inline bool make_layout(const ElementwiseProblem& problem, Layout& layout) {
  int order[kMaxRank], used = 0;
  for (int d = 0; d < problem.rank; ++d) {
    if (problem.sizes[d] == 1) continue;
    if (used == kMaxRank) return false;
    order[used++] = d;
  }
  std::sort(order, order + used, [&](int a, int b) { return problem.out.strides[a] < problem.out.strides[b]; });

  layout.count = 1;
  layout.rank = 0;
  int64_t x_span = 0, y_span = 0;
  for (int i = 0; i < used; ++i) {
    const int64_t size = problem.sizes[order[i]], x_stride = problem.x.strides[order[i]];
    const int64_t y_stride = problem.op == ElementwiseOp::kAdd ? problem.y.strides[order[i]] : 0;
    layout.count *= size;
    x_span += (size - 1) * x_stride;
    y_span += (size - 1) * y_stride;
    if (layout.rank > 0) {
      Axis& inner = layout.axes[layout.rank - 1];
      const int64_t inner_size = inner.size.value;
      if (x_stride == inner.strides[0] * inner_size && y_stride == inner.strides[1] * inner_size) {
        inner.size = WideDivisor::of(inner_size * size);
        continue;
      }
    }
    layout.axes[layout.rank++] = {WideDivisor::of(size), {x_stride, y_stride}};
  }
  if (layout.rank == 0) layout.axes[layout.rank++] = {WideDivisor::of(1), {0, 0}};
  layout.fits_32_bits = std::max<int64_t>({layout.count, x_span, y_span}) <= INT32_MAX;
  return true;
}

}  // namespace fusedops
