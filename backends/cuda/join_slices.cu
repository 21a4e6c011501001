// The second kernel of a product whose K was cut into slices.
#include "finish.cuh"
#include "launch.h"

namespace fusedops {
namespace {

constexpr int kThreads = 128;
constexpr int kLanesPerQuad = 4;  // they share out the slices, for more loads in flight

struct Params {
  Job job;
  Matrix partial;
  int slices;
  uint32_t quads_per_row, quads;
};

__global__ void __launch_bounds__(kThreads) join_slices_kernel(const __grid_constant__ Params params) {
  const Job& job = params.job;
  const uint32_t index = (blockIdx.x * kThreads + threadIdx.x) / kLanesPerQuad, lane = threadIdx.x % kLanesPerQuad;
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
  float v[4] = {};
#pragma unroll 8
  for (int slice = lane; slice < params.slices; slice += kLanesPerQuad) {
    // Rows are padded to whole quads.
    const float4 part = *reinterpret_cast<const float4*>(first + slice * params.partial.batch_stride);
    v[0] += part.x, v[1] += part.y, v[2] += part.z, v[3] += part.w;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    for (int step = 1; step < kLanesPerQuad; step *= 2) v[i] += __shfl_xor_sync(kWholeWarp, v[i], step);
  }
  if (lane == 0 && index < params.quads) quad.finish</*kMayGate=*/false>(job, v, false, [](auto&) {});
}

}  // namespace

Status join_slices(const Launch& launch, const Job& job, const Matrix& partial, int slices) {
  // The planner slices only outputs of a few tiles, so these counts are small.
  const uint32_t quads_per_row = ceil_div(job.b.extent, 4), quads = job.batch * job.a.extent * quads_per_row;
  return launch_kernel<join_slices_kernel>(launch, {ceil_div(quads * kLanesPerQuad, kThreads), kThreads},
                                           Params{job, partial, slices, quads_per_row, quads});
}

}  // namespace fusedops
