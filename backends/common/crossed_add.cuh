// add where one input is dense along another axis than the output, as in x + y.t(): its tiles turn in shared memory.
#pragma once

#include "elementwise_layout.cuh"
#include "launch.cuh"
#include "pack.cuh"

namespace fusedops {

constexpr int kCrossedTile = 64;
constexpr int kCrossedThreads = 256;

// Rows run along the output's dense axis, and columns along the crossed input's.
struct CrossedArguments {
  Matrix out, straight, crossed;  // their batch strides are not used
  int64_t rows, cols;
  int32_t crossed_input;
  WideDivisor row_tiles, col_tiles, between;  // `between` counts the planes that lie between the two axes in the output
  Layout layout;
};

// The axis along which `input` is dense while the output is not, if both are long enough to tile; else 0.
inline int crossing_axis(const Layout& layout, int input) {
  constexpr uint64_t kShortest = kCrossedTile / 4;
  if (layout.axes[0].strides[input] <= 1 || layout.axes[0].size.value < kShortest) return 0;
  for (int d = 1; d < layout.rank; ++d) {
    if (layout.axes[d].strides[input] == 1 && layout.axes[d].size.value >= kShortest) return d;
  }
  return 0;
}

inline bool crosses_layouts(const Layout& layout) { return crossing_axis(layout, 0) || crossing_axis(layout, 1); }

// A thread's share of a tile: one place along the dense axis, and every few along the other.
template <typename T>
struct CrossedShare {
  static constexpr int kStep = kCrossedThreads / kCrossedTile, kCount = kCrossedTile / kStep;

  Pack<T, 1> elements[kCount] = {};

  __device__ __forceinline__ void load(const T* source, int64_t stride, int extent) {
#pragma unroll
    for (int i = 0; i < kCount; ++i, source += kStep * stride) {
      if (i * kStep < extent) elements[i].load(source);
    }
  }
};

template <typename Out, typename Straight, typename Crossed>
__global__ __launch_bounds__(kCrossedThreads) void crossed_add_kernel(const CrossedArguments arguments) {
  wait_and_launch_dependents();
  constexpr int kStep = CrossedShare<Out>::kStep, kCount = CrossedShare<Out>::kCount;
  __shared__ float tile[kCrossedTile][kCrossedTile + 1];  // the odd pitch spreads a column over all banks

  int64_t col_tile = block_index();
  int64_t row_tile = arguments.col_tiles.take(col_tile);
  int64_t plane = arguments.row_tiles.take(row_tile);
  const int64_t outer = arguments.between.take(plane), row = row_tile * kCrossedTile, col = col_tile * kCrossedTile;
  const int64_t corner[1] = {(outer * arguments.rows + row) * arguments.out.row_stride + plane * arguments.cols + col};
  if (corner[0] >= arguments.layout.count) return;
  Location location[1];
  arguments.layout.locate(corner, location);
  const int64_t x_offset = location[0].offsets[0], y_offset = location[0].offsets[1];

  const int rows = arguments.rows - row < kCrossedTile ? arguments.rows - row : kCrossedTile;
  const int cols = arguments.cols - col < kCrossedTile ? arguments.cols - col : kCrossedTile;
  const int along = threadIdx.x % kCrossedTile, across = threadIdx.x / kCrossedTile;
  const int own_cols = along < rows ? cols - across : 0, own_rows = along < cols ? rows - across : 0;

  const Matrix &crossed = arguments.crossed, &straight = arguments.straight;
  CrossedShare<Crossed> turned;
  turned.load(static_cast<const Crossed*>(crossed.data) + (arguments.crossed_input ? y_offset : x_offset) + along +
                  across * crossed.col_stride,
              crossed.col_stride, own_cols);
  CrossedShare<Straight> direct;
  direct.load(static_cast<const Straight*>(straight.data) + (arguments.crossed_input ? x_offset : y_offset) +
                  across * straight.row_stride + along * straight.col_stride,
              straight.row_stride, own_rows);
#pragma unroll
  for (int i = 0; i < kCount; ++i) tile[along][across + i * kStep] = turned.elements[i][0];
  __syncthreads();

  Out* target = static_cast<Out*>(arguments.out.data) + corner[0] + across * arguments.out.row_stride + along;
#pragma unroll
  for (int i = 0; i < kCount; ++i, target += kStep * arguments.out.row_stride) {
    if (i * kStep < own_rows) *target = from_float<Out>(direct.elements[i][0] + tile[across + i * kStep][along]);
  }
}

inline Status launch_crossed_add(const ElementwiseProblem& problem, const Layout& layout, const Context& context) {
  const int input = crossing_axis(layout, 1) ? 1 : 0, axis = crossing_axis(layout, input);
  const auto matrix = [&](int i) -> Matrix {
    const StridedTensor& tensor = i ? problem.y : problem.x;
    return {tensor.data, 0, layout.axes[axis].strides[i], layout.axes[0].strides[i], tensor.dtype};
  };
  const int64_t rows = layout.axes[axis].size.value, cols = layout.axes[0].size.value;
  int64_t between = 1;
  for (int d = 1; d < axis; ++d) between *= layout.axes[d].size.value;
  const int64_t row_tiles = ceil_div(rows, kCrossedTile), col_tiles = ceil_div(cols, kCrossedTile);
  const CrossedArguments arguments{{problem.out.data, 0, between * cols, 1, problem.out.dtype},
                                   matrix(1 - input),
                                   matrix(input),
                                   rows,
                                   cols,
                                   input,
                                   WideDivisor::of(row_tiles),
                                   WideDivisor::of(col_tiles),
                                   WideDivisor::of(between),
                                   layout};
  const auto kernel = for_element_type(arguments.straight.dtype, [&](auto straight) {
    return for_element_type(arguments.crossed.dtype, [](auto crossed) {
      using Straight = decltype(straight);
      using Crossed = decltype(crossed);
      using Out = std::conditional_t<std::is_same_v<Straight, Crossed>, Straight, float>;
      return &crossed_add_kernel<Out, Straight, Crossed>;
    });
  });
  const int64_t blocks = layout.count / (rows * cols) * row_tiles * col_tiles;
  return launch_blocks(kernel, blocks, kCrossedThreads, arguments, context);
}

}  // namespace fusedops
