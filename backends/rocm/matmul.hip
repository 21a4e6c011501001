// The ROCm backend's entry points: orient the problem, plan it, launch.
#include <hip/hip_runtime.h>

#include <utility>

#include "gemm_kernel.h"

namespace fusedops::rocm {
namespace {

constexpr int kReduceThreads = 256;

struct ReduceArguments {
  const float* partials;  // dense [splits, batches, rows, cols]
  int64_t splits, count;  // count = batches * rows * cols
  Destination destination;
};

// Adds the splits in order, which makes split-K deterministic, and runs the epilogue once.
__global__ __launch_bounds__(kReduceThreads) void reduce_splits_kernel(const ReduceArguments arguments) {
  const int64_t index = block_index() * kReduceThreads + threadIdx.x;
  if (index >= arguments.count) return;
  float sum = 0.0f;
#pragma unroll 8
  for (int64_t split = 0; split < arguments.splits; ++split) sum += arguments.partials[split * arguments.count + index];

  const Destination& destination = arguments.destination;
  const int64_t line = index / destination.cols, batch = line / destination.rows;
  finish_one(destination, sum, batch, line % destination.rows, index % destination.cols);
}

Operand operand_of(const Matrix& matrix, int64_t lines, int64_t line_stride, int64_t k_stride) {
  const bool k_dense = k_stride == 1 || line_stride != 1 || lines == 1;
  return {matrix.data, lines, matrix.batch_stride, line_stride, k_stride, k_dense};
}

// The kernel's rows are a thin side if there is one, for the small tile, and else cross the output's dense axis.
bool runs_transposed(const MatmulProblem& problem) {
  const int thin = 2 * kTileShapes[0].rows;
  if (std::min(problem.m, problem.n) <= thin && std::max(problem.m, problem.n) > thin) return problem.n < problem.m;
  return problem.epilogue.out.col_stride != 1;
}

template <typename T, int kShape = 0>
Status launch_gemm(int shape, const GemmArguments& arguments, const Context& context) {
  if constexpr (kShape + 1 < tile_shape_count(sizeof(T))) {
    if (shape > kShape) return launch_gemm<T, kShape + 1>(shape, arguments, context);
  }
  return launch_blocks(gemm_kernel<T, kShape>, arguments.order.blocks, kTileShapes[kShape].threads, arguments, context);
}

Status matmul(const MatmulProblem& problem, const Context& context) {
  int compute_units = 0;
  const hipError_t error = hipDeviceGetAttribute(&compute_units, hipDeviceAttributeMultiprocessorCount, context.device);
  if (error != hipSuccess) return hipGetErrorString(error);

  Operand a = operand_of(problem.a, problem.m, problem.a.row_stride, problem.a.col_stride);
  Operand b = operand_of(problem.b, problem.n, problem.b.col_stride, problem.b.row_stride);
  const bool transposed = runs_transposed(problem);
  if (transposed) std::swap(a, b);
  const int64_t rows = a.lines, cols = b.lines;
  const Destination destination{problem.epilogue, rows, cols, transposed};

  const int element_bytes = size_of(problem.a.dtype);
  const Plan plan = make_plan(problem.batch, rows, cols, problem.k, element_bytes, compute_units);
  const TileShape& shape = kTileShapes[plan.tile_shape];
  const auto order = TileOrder::of(ceil_div(rows, shape.rows), ceil_div(cols, shape.cols), problem.batch * plan.splits);
  GemmArguments gemm{a, b, problem.k, plan.split_depth, WideDivisor::of(problem.batch), order, destination};
  const auto launch = [&](auto type) { return launch_gemm<decltype(type)>(plan.tile_shape, gemm, context); };
  if (plan.splits == 1) return for_element_type(problem.a.dtype, launch);

  const int64_t count = problem.batch * rows * cols;
  float* partials = static_cast<float*>(context.allocate(context.owner, plan.splits * count * sizeof(float)));
  if (!partials) return "out of memory for the partial sums";
  Epilogue unchanged{Activation::kNone, 1.0f};
  unchanged.out = {partials, rows * cols, cols, 1, DType::kFloat32};
  gemm.destination = {unchanged, rows, cols, false};
  if (const Status status = for_element_type(problem.a.dtype, launch)) return status;
  const ReduceArguments reduce{partials, plan.splits, count, destination};
  return launch_blocks(reduce_splits_kernel, ceil_div(count, kReduceThreads), kReduceThreads, reduce, context);
}

}  // namespace
}  // namespace fusedops::rocm

// The architectures that the library has code for, such as "gfx90a gfx942".
FUSEDOPS_EXPORT const char* fusedops_architectures() { return FUSEDOPS_ARCHITECTURES; }

int32_t fusedops_device_count() {
  int count = 0;
  return hipGetDeviceCount(&count) == hipSuccess ? count : 0;
}

fusedops::Status fusedops_matmul(const fusedops::MatmulProblem* problem, const fusedops::Context* context) {
  return fusedops::rocm::matmul(*problem, *context);
}
