// Products with too few rows or columns to fill any tile: dot products, a matrix by a vector, batches of tiny matrices.
// A group of neighbouring threads shares out the K of each output element.
#include "../../common/divisor.cuh"
#include "../../common/epilogue.cuh"
#include "../../common/launch.cuh"
#include "../../common/pack.cuh"
#include "../launch.h"
#include "../ptx.cuh"

namespace fusedops::portable {
namespace {

constexpr int kThreadBits = 8, kThreads = 1 << kThreadBits, kWarpBits = 5;
constexpr int kLoads = 4;  // of each operand that a thread has in flight

struct ThinParams {
  Job job;
  Divisor cols, rows, slices;
  uint32_t outputs;  // of every slice
  int group_bits;
  int64_t slice_k;
};

// The thread's share of a dot product of length k. Short sums are added up, so that the error grows slowly with k.
template <typename T, int kWidth>
__device__ __forceinline__ float partial_dot(const T* a, int64_t a_step, const T* b, int64_t b_step, int64_t k,
                                             int step) {
  float total = 0.0f;
#pragma unroll 1
  for (; k > 0; k -= kLoads * step) {
    Pack<T, kWidth> x[kLoads] = {}, y[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i, a += a_step, b += b_step) {
      if (i * step < k) x[i].load(a), y[i].load(b);
    }
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kLoads * kWidth; ++i) sum = fmaf(x[i / kWidth][i % kWidth], y[i / kWidth][i % kWidth], sum);
    total += sum;
  }
  return total;
}

// Leaves each group's total in its first thread.
__device__ __forceinline__ float sum_over_group(float sum, int group) {
#pragma unroll 1
  for (int step = min(group, 32) / 2; step > 0; step /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);
  if (group <= 32) return sum;
  __shared__ float of_warps[kThreads / 32];
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x % group == 0) {
    for (int warp = 1; warp < group / 32; ++warp) sum += of_warps[threadIdx.x / 32 + warp];
  }
  return sum;
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads) thin_kernel(const __grid_constant__ ThinParams params) {
  const Job& job = params.job;
  const int group = 1 << params.group_bits, member = threadIdx.x & group - 1;
  const uint32_t output = (blockIdx.x << kThreadBits - params.group_bits) + (threadIdx.x >> params.group_bits);
  uint32_t col = min(output, params.outputs - 1), row = params.cols.take(col);
  const uint32_t out_batch = params.rows.take(row);
  uint32_t slice = out_batch;
  const uint32_t batch = params.slices.take(slice);
  const int64_t first = slice * params.slice_k + member * kWidth, end = min(job.k, (slice + 1) * params.slice_k);
  const T* a = static_cast<const T*>(job.a.data) + offset_of(job.a, batch, row, first);
  const T* b = static_cast<const T*>(job.b.data) + offset_of(job.b, batch, col, first);
  const int step = group * kWidth;
  wait_and_launch_dependents();
  const BiasAlpha bias_alpha = load_bias_alpha(job.epilogue, batch, job.vectors_along_rows ? row : col);
  const float part = partial_dot<T, kWidth>(a, step * job.a.col_stride, b, step * job.b.col_stride, end - first, step);
  const float sum = sum_over_group(part, group);
  if (member == 0 && output < params.outputs) finish_element(job.epilogue, sum, bias_alpha, out_batch, row, col);
}

// Enough threads that each makes one round of loads; more than a warp only where the card would else be idle.
int group_bits_for(int64_t loads, int64_t outputs, const KernelSpec& spec, const Card& card) {
  const int64_t resident_threads = card.multiprocessors * blocks_per_sm(spec) * kThreads;
  int bits = 0;
  while (kLoads << bits < loads && bits < kThreadBits && (bits < kWarpBits || outputs << bits < resident_threads))
    ++bits;
  return bits;
}

}  // namespace
}  // namespace fusedops::portable

namespace fusedops {

Status launch_portable_thin(const Launch& launch, const Job& job, const Plan& plan) {
  using namespace portable;
  return for_element_type(job.a.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kWidth = kPackWidth<T>;
    const bool packs = job.a.layout == Layout::kRow && job.b.layout == Layout::kRow && job.k % kWidth == 0;
    const int64_t slice_k = ceil_div(ceil_div(job.k, plan.slices), kWidth) * kWidth;
    const uint32_t outputs = job.batch * plan.slices * job.a.extent * job.b.extent;
    const ThinParams params{job,
                            Divisor::of(job.b.extent),
                            Divisor::of(job.a.extent),
                            Divisor::of(plan.slices),
                            outputs,
                            group_bits_for(packs ? slice_k / kWidth : std::min(slice_k, job.k), outputs,
                                           kKernels[plan.kernel], launch.card),
                            slice_k};
    const Geometry geometry{ceil_div(outputs, kThreads >> params.group_bits), kThreads};
    return packs ? launch_kernel<thin_kernel<T, kWidth>>(launch, geometry, params)
                 : launch_kernel<thin_kernel<T, 1>>(launch, geometry, params);
  });
}

}  // namespace fusedops
