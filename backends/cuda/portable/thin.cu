// Products with too few rows or columns to fill any tile: dot products, a matrix by a vector, batches of tiny matrices.
// A team of neighbouring threads shares out the K of each output element.
#include "../../common/divisor.cuh"
#include "../../common/epilogue.cuh"
#include "../../common/launch.cuh"
#include "../../common/pack.cuh"
#include "../launch.h"
#include "group_cursor.cuh"
#include "thin.h"

namespace fusedops::portable {
namespace {

using namespace thin;

struct ThinParams {
  Job job;
  Divisor cols, rows, slices, share;  // see even_share()
  uint32_t outputs;                   // of every slice
  int team_bits;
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

// Leaves each team's total in its first thread.
__device__ __forceinline__ float sum_over_team(float sum, int team) {
#pragma unroll 1
  for (int step = min(team, 32) / 2; step > 0; step /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);
  if (team <= 32) return sum;
  __shared__ float of_warps[kThreads / 32];
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x % team == 0) {
    for (int warp = 1; warp < team / 32; ++warp) sum += of_warps[threadIdx.x / 32 + warp];
  }
  return sum;
}

// Finds the group of the thread's row. Meanwhile its first loads are prefetched, as if the groups were equal.
template <typename T>
__device__ __forceinline__ uint32_t find_group(const ThinParams& params, uint32_t row, const T* a, const T* b,
                                               bool loads) {
  const Job& job = params.job;
  if (loads) prefetch_l2(a);
  if (loads && job.a.extent >= job.groups) prefetch_l2(b + params.share.quotient(row) * job.b.batch_stride);
  GroupCursor cursor;
  cursor.start<kThreads>(job, params.cols.quotient(blockIdx.x << kThreadBits - params.team_bits), threadIdx.x);
  return cursor.seek_each(job, row);
}

template <typename T, int kWidth, bool kGrouped>
__global__ void __launch_bounds__(kThreads) thin_kernel(const __grid_constant__ ThinParams params) {
  const Job& job = params.job;
  const int team = 1 << params.team_bits, member = threadIdx.x & team - 1;
  const uint32_t output = (blockIdx.x << kThreadBits - params.team_bits) + (threadIdx.x >> params.team_bits);
  uint32_t col = min(output, params.outputs - 1), row = params.cols.take(col);
  const uint32_t out_batch = params.rows.take(row);
  uint32_t slice = out_batch;
  const uint32_t batch = params.slices.take(slice);
  const int64_t first = slice * params.slice_k + member * kWidth, end = min(job.k, (slice + 1) * params.slice_k);
  const T* a = static_cast<const T*>(job.a.data) + offset_of(job.a, batch, row, first);
  const T* b = static_cast<const T*>(job.b.data) + offset_of(job.b, batch, col, first);
  const int step = team * kWidth;
  wait_and_launch_dependents();
  const uint32_t b_batch = kGrouped ? find_group(params, row, a, b, first < end) : batch;
  const bool padding = kGrouped && b_batch == job.groups;
  if (kGrouped) b += b_batch * job.b.batch_stride;
  const Epilogue& epilogue = job.epilogue;
  const BiasAlpha bias_alpha = load_bias_alpha(epilogue, padding ? 0 : b_batch, job.vectors_along_rows ? row : col);
  const int64_t k = padding ? 0 : end - first;
  const float part = partial_dot<T, kWidth>(a, step * job.a.col_stride, b, step * job.b.col_stride, k, step);
  const float sum = sum_over_team(part, team);
  if (member > 0 || output >= params.outputs) return;
  if (padding) {
    for (void* data : {epilogue.out.data, epilogue.preactivation}) {
      if (data) store_from_float(data, epilogue.out.dtype, offset_of(epilogue.out, 0, row, col), 0.0f);
    }
  } else {
    finish_element(epilogue, sum, bias_alpha, out_batch, row, col);
  }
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
                            Divisor::of(job.offsets ? even_share(job) : 1),
                            outputs,
                            team_bits(packs ? slice_k / kWidth : std::min(slice_k, job.k), outputs,
                                      launch.card.multiprocessors * blocks_per_sm(kKernels[plan.kernel])),
                            slice_k};
    const Geometry geometry{ceil_div(outputs, kThreads >> params.team_bits), kThreads};
    const auto launch_for = [&](auto grouped) {
      return packs ? launch_kernel<thin_kernel<T, kWidth, grouped>>(launch, geometry, params)
                   : launch_kernel<thin_kernel<T, 1, grouped>>(launch, geometry, params);
    };
    return job.offsets ? launch_for(std::true_type{}) : launch_for(std::false_type{});
  });
}

}  // namespace fusedops
