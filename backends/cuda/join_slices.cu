// The second kernel of a product whose K was cut into slices, whose batch was stacked, or whose gate and up products
// ran apart.
#include "finish.cuh"
#include "launch.h"

namespace fusedops {
namespace {

constexpr int kThreads = 128, kLaneBits = 2;

struct Params {
  Job job;
  Matrix partial;
  int slices;
  int lane_bits;  // a quad's lanes share out its slices, for more loads in flight
  uint32_t quads_per_row, quads;
};

// Leaves the sum of a quad's slices in each of its lanes.
__device__ __forceinline__ void sum_slices(const Params& params, const float* first, float (&v)[4]) {
  const int lanes = 1 << params.lane_bits;
#pragma unroll 8
  for (int slice = threadIdx.x & lanes - 1; slice < params.slices; slice += lanes) {
    // Rows are padded to whole quads.
    const float4 part = *reinterpret_cast<const float4*>(first + slice * params.partial.batch_stride);
    v[0] += part.x, v[1] += part.y, v[2] += part.z, v[3] += part.w;
  }
  if (lanes == 1) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    for (int step = 1; step < 1 << kLaneBits; step *= 2) v[i] += __shfl_xor_sync(kWholeWarp, v[i], step);
  }
}

template <bool kGated>
__global__ void __launch_bounds__(kThreads) join_slices_kernel(const __grid_constant__ Params params) {
  const Job& job = params.job;
  const uint32_t thread = blockIdx.x * kThreads + threadIdx.x, index = thread >> params.lane_bits;
  const uint32_t clamped = min(index, params.quads - 1), line = clamped / params.quads_per_row;
  const uint32_t rows = job.a.extent;
  const uint32_t col = clamped % params.quads_per_row * 4;
  Quads<1> quad{{line / rows, line % rows, col, 1, int(job.b.extent - col)}};
  if (index < params.quads_per_row || (job.vectors_along_rows && col == 0)) {
    prefetch_vectors(job.epilogue, quad.batch, job.vectors_along_rows ? quad.row : col);
  }
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  quad.load_vectors(job, quad.batch);
  const float* first = static_cast<const float*>(params.partial.data) +
                       offset_of(params.partial, quad.batch * params.slices, quad.row, col);
  float v[4] = {}, up[4] = {};
  sum_slices(params, first, v);
  if (kGated) sum_slices(params, first + job.batch * params.slices * params.partial.batch_stride, up);
  if (thread != index << params.lane_bits || index >= params.quads) return;
  quad.finish<kGated>(job, v, false, [&](auto& values) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = up[i];
  });
}

}  // namespace

Status join_slices(const Launch& launch, const Job& job, const Matrix& partial, int slices) {
  // The planner keeps these counts within 32 bits.
  const uint32_t quads_per_row = ceil_div(job.b.extent, 4), quads = job.batch * job.a.extent * quads_per_row;
  Params params{job, partial, slices, slices > 1 ? kLaneBits : 0, quads_per_row, quads};
  params.job.b.up = job.a.up;  // where the epilogue looks for a gate
  const Geometry geometry{ceil_div(quads << params.lane_bits, kThreads), kThreads};
  return job.a.up ? launch_kernel<join_slices_kernel<true>>(launch, geometry, params)
                  : launch_kernel<join_slices_kernel<false>>(launch, geometry, params);
}

}  // namespace fusedops
