// The ROCm backend's entry points: orient the problem, plan it, launch.
#include <hip/hip_runtime.h>

#include <optional>
#include <string>
#include <utility>

#include "gemm_kernel.h"
#include "library_choice.h"

namespace fusedops::rocm {
namespace {

constexpr int kReduceThreads = 256;

thread_local std::optional<Plan> last_plan;

struct ReduceArguments {
  const float *partials, *up_partials;  // dense [splits, batches, rows, cols]
  int64_t splits, count;                // count = batches * rows * cols
  Destination destination;
};

// Adds the splits in order, which makes split-K deterministic, and runs the epilogue once.
__global__ __launch_bounds__(kReduceThreads) void reduce_splits_kernel(const ReduceArguments arguments) {
  const int64_t index = block_index() * kReduceThreads + threadIdx.x;
  if (index >= arguments.count) return;
  const auto total = [&](const float* partials) {
    float sum = 0.0f;
#pragma unroll 8
    for (int64_t split = 0; split < arguments.splits; ++split) sum += partials[split * arguments.count + index];
    return sum;
  };

  const Destination& destination = arguments.destination;
  const int64_t line = index / destination.cols, batch = line / destination.rows;
  const int64_t row = line % destination.rows, col = index % destination.cols;
  const float sum = total(arguments.partials);
  if (!destination.gated) return finish_one(destination, sum, batch, row, col);
  const float up = total(arguments.up_partials);
  finish_gated<1>(destination, &sum, &up, batch, row, col);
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

Status launch_whole(GemmArguments gemm, const Plan& plan, DType dtype, const Context& context) {
  return for_element_type(dtype,
                          [&](auto type) { return launch_gemm<decltype(type)>(plan.tile_shape, gemm, context); });
}

// Each split's sums go to scratch memory as they are, and a second kernel finishes them.
Status launch_splits(GemmArguments gemm, const Plan& plan, DType dtype, const Context& context) {
  const int64_t splits = plan.splits;
  const Destination destination = gemm.destination;
  const int64_t rows = destination.rows, cols = destination.cols, count = gemm.batches.value * rows * cols;
  const int64_t bytes = (1 + destination.gated) * splits * count * sizeof(float);
  float* partials = static_cast<float*>(context.allocate(context.owner, bytes));
  if (!partials) return "out of memory for the partial sums";
  float* up_partials = destination.gated ? partials + splits * count : nullptr;
  Epilogue unchanged{Activation::kNone, 1.0f};
  unchanged.out = {partials, rows * cols, cols, 1, DType::kFloat32};
  if (destination.gated) std::swap(unchanged.preactivation, unchanged.out.data);
  gemm.destination = {unchanged, rows, cols, false, destination.gated, up_partials};
  if (const Status status = launch_whole(gemm, plan, dtype, context)) return status;
  const ReduceArguments reduce{partials, up_partials, splits, count, destination};
  return launch_blocks(reduce_splits_kernel, ceil_div(count, kReduceThreads), kReduceThreads, reduce, context);
}

hipError_t describe(int device, Card& card) {
  int major = 0, minor = 0;
  hipError_t error = hipDeviceGetAttribute(&card.compute_units, hipDeviceAttributeMultiprocessorCount, device);
  if (!error) error = hipDeviceGetAttribute(&major, hipDeviceAttributeComputeCapabilityMajor, device);
  if (!error) error = hipDeviceGetAttribute(&minor, hipDeviceAttributeComputeCapabilityMinor, device);
  card.capability = 10 * major + minor;
  return error;
}

std::string name_of(const Plan& plan) {
  if (plan.splits == kLibraryPlan.splits) return "library";
  const TileShape& shape = kTileShapes[plan.tile_shape];
  return std::to_string(shape.rows) + "x" + std::to_string(shape.cols) + " split=" + std::to_string(plan.splits);
}

Status matmul(const MatmulProblem& problem, const MatmulExtension& extension, const Context& context) {
  Card card;
  if (const hipError_t error = describe(context.device, card)) return hipGetErrorString(error);

  const auto columns_of = [&](const Matrix& b) { return operand_of(b, problem.n, b.col_stride, b.row_stride); };
  Operand a = operand_of(problem.a, problem.m, problem.a.row_stride, problem.a.col_stride), b = columns_of(problem.b);
  const bool gated = extension.b_up.data, transposed = !gated && runs_transposed(problem);
  if (transposed) std::swap(a, b);
  const int64_t rows = a.lines, cols = b.lines;
  const Destination destination{problem.epilogue, rows, cols, transposed, gated, extension.up_product};

  const Plan plan =
      make_plan(problem.batch, rows, cols << gated, problem.k, size_of(problem.a.dtype), card.compute_units);
  if (library_is_faster(problem, gated, plan, card)) {
    last_plan = kLibraryPlan;
    return run_library_plan(problem, extension, context);
  }
  last_plan = plan;
  const auto order = TileOrder::of(plan.down, plan.across, problem.batch * plan.splits);
  const Operand b_up = columns_of(extension.b_up);
  const auto batches = WideDivisor::of(problem.batch);
  const GemmArguments gemm{a, {b, b_up}, problem.k, plan.split_depth, batches, order, destination};
  return (plan.splits == 1 ? launch_whole : launch_splits)(gemm, plan, problem.a.dtype, context);
}

}  // namespace
}  // namespace fusedops::rocm

// The launch's own result: since ROCm 7, hipGetLastError also reports what failed before, in other libraries too.
fusedops::Status fusedops::launch_early(const void* kernel, const Context& context, const Geometry& geometry,
                                        const void* params) {
  void* arguments[] = {const_cast<void*>(params)};
  const hipError_t error = hipLaunchKernel(kernel, geometry.grid, geometry.threads, arguments, geometry.shared_bytes,
                                           static_cast<hipStream_t>(context.stream));
  return error == hipSuccess ? nullptr : hipGetErrorString(error);
}

// The architectures that the library has code for, such as "gfx90a gfx942".
FUSEDOPS_EXPORT const char* fusedops_architectures() { return FUSEDOPS_ARCHITECTURES; }

// The plan of this thread's latest product, such as "128x128 split=1" or "library", after a tab: there is no signature.
FUSEDOPS_EXPORT const char* fusedops_last_plan() {
  using namespace fusedops::rocm;
  thread_local std::string text;
  return (text = last_plan ? "\t" + name_of(*last_plan) : "").c_str();
}

int32_t fusedops_device_count() {
  int count = 0;
  return hipGetDeviceCount(&count) == hipSuccess ? count : 0;
}

fusedops::Status fusedops_matmul(const fusedops::MatmulProblem* problem, const fusedops::Context* context) {
  return fusedops::rocm::matmul(*problem, {}, *context);
}

fusedops::Status fusedops_matmul_extended(const fusedops::MatmulProblem* problem,
                                          const fusedops::MatmulExtension* extension,
                                          const fusedops::Context* context) {
  if (extension->offsets || extension->row_index || problem->epilogue.activation != fusedops::Activation::kSilu) {
    return "of the extended products, the ROCm backend has only the one gated by SiLU";
  }
  return fusedops::rocm::matmul(*problem, *extension, *context);
}
