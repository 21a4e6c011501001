#include "narrow.h"

#include "../../common/divisor.cuh"
#include "../../common/epilogue.cuh"
#include "../split/parts.cuh"

namespace fusedops::hopper {
namespace {

constexpr int kThreads = 512, kMostLines = 32, kLoadsAtOnce = 6;
constexpr float kLeastNormal = 0x1p-14f, kSubnormalError = 0x1p-25f;  // of float16

// A thread block takes a few whole lines of one operand.
struct Side {
  Operand source;
  NarrowOperand target;
  int lines;
  Divisor blocks_per_matrix;
};

struct Params {
  Side a, b;
  int k;
  uint32_t blocks_of_a;
};

struct Totals {
  uint32_t largest[kMostLines], subnormals[kMostLines];
};

// Four neighbours, of which `valid` exist.
__device__ __forceinline__ float4 load_run(const float* source, int valid) {
  if (valid >= 4) return *reinterpret_cast<const float4*>(source);
  return {load_if(valid > 0, source), load_if(valid > 1, source + 1), load_if(valid > 2, source + 2), 0.0f};
}

// Reads its lines twice, the second time from cache. A thread's runs lie along one line, or across four.
template <bool kColDense>
__device__ __forceinline__ void narrow_lines(const Side& side, int k, uint32_t block, Totals& totals) {
  constexpr int kOwn = kColDense ? 4 : 1;
  const int batch = side.blocks_per_matrix.take(block), first_line = block * side.lines;
  const int per_line = kThreads / side.lines, k_step = 4 * per_line, across = side.lines / 4;
  const int line = kColDense ? threadIdx.x % across * 4 : threadIdx.x / per_line;
  const int first_k = kColDense ? threadIdx.x / across : threadIdx.x % per_line * 4;
  const int lines_left = side.source.extent - first_line - line;
  const uint32_t same_lines = kColDense ? kWholeWarp / ((1u << across) - 1) << threadIdx.x % across : kWholeWarp;
  const bool reports = threadIdx.x % 32 < (kColDense ? across : 1);
  const auto for_each_run = [&](auto body) {
    const float* source =
        static_cast<const float*>(side.source.data) + offset_of(side.source, batch, first_line + line, 0);
#pragma unroll 1
    for (int64_t first = first_k; first < k && lines_left > 0; first += kLoadsAtOnce * k_step) {
      float4 runs[kLoadsAtOnce];
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        const int64_t at = first + i * k_step;
        runs[i] =
            load_run(source + at * (kColDense ? side.source.col_stride : 1), kColDense && at < k ? lines_left : k - at);
      }
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) body(first + i * k_step, &runs[i].x);
    }
  };

  float largest[kOwn] = {};
  for_each_run([&](int64_t, const float* run) {
#pragma unroll
    for (int i = 0; i < 4; ++i) largest[i % kOwn] = fmaxf(largest[i % kOwn], fabsf(run[i]));
  });
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const uint32_t bits = __reduce_max_sync(same_lines, __float_as_uint(largest[i]));
    if (reports) atomicMax(&totals.largest[line + i], bits);
  }
  __syncthreads();

  float gain[kOwn];
  uint32_t subnormals[kOwn] = {};
#pragma unroll
  for (int i = 0; i < kOwn; ++i) gain[i] = split::Scale::of(totals.largest[line + i]).gain();
  const Operand& copy = side.target.copy;
  __half* target = static_cast<__half*>(copy.data) + offset_of(copy, batch, first_line + line, 0);
  for_each_run([&](int64_t at, const float* run) {
    float scaled[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scaled[i] = run[i] * gain[i % kOwn];
      subnormals[i % kOwn] += run[i] != 0.0f & fabsf(scaled[i]) < kLeastNormal;
    }
    store_bits_if(at < k, target + at * (kColDense ? copy.col_stride : 1),
                  uint2{pack<__half>(scaled[0], scaled[1]), pack<__half>(scaled[2], scaled[3])});
  });
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (subnormals[i]) atomicAdd(&totals.subnormals[line + i], subnormals[i]);
  }
  __syncthreads();

  if (threadIdx.x < side.lines) {
    const float line_largest = __uint_as_float(totals.largest[threadIdx.x]);
    const float line_gain = split::Scale::of(totals.largest[threadIdx.x]).gain();
    side.target.notes.of(batch)[first_line + threadIdx.x] = {
        1 / line_gain, line_largest * line_gain,
        line_largest < INFINITY ? totals.subnormals[threadIdx.x] * kSubnormalError : NAN};
  }
}

__global__ void __launch_bounds__(kThreads, 2) narrow_kernel(const __grid_constant__ Params params) {
  __shared__ Totals totals;
  if (threadIdx.x < kMostLines) totals.largest[threadIdx.x] = totals.subnormals[threadIdx.x] = 0;
  __syncthreads();
  wait_and_launch_dependents();
  const bool is_a = blockIdx.x < params.blocks_of_a;
  const Side& side = is_a ? params.a : params.b;
  const uint32_t block = blockIdx.x - (is_a ? 0 : params.blocks_of_a);
  is_col_dense(side.source.layout) ? narrow_lines<true>(side, params.k, block, totals)
                                   : narrow_lines<false>(side, params.k, block, totals);
}

Status prepare_side(const Launch& launch, const Operand& source, int64_t k, Side& side) {
  const bool col_dense = is_col_dense(source.layout);
  const int64_t pitch = repacked_pitch(2 * (col_dense ? source.extent : k)) / 2;
  Operand copy = source;
  copy.dtype = DType::kFloat16;
  copy.batch_stride = (col_dense ? k : source.extent) * pitch;
  copy.row_stride = col_dense ? 1 : pitch, copy.col_stride = col_dense ? pitch : 1;
  const int64_t copy_bytes = 2 * source.count * copy.batch_stride;
  const int64_t notes = ceil_div(source.extent, kNotesUnit) * kNotesUnit;
  FUSEDOPS_TRY(launch.scratch(copy_bytes + source.count * notes * sizeof(LineNote), copy.data));
  // As many lines as the threads can load at once.
  int lines = col_dense ? kMostLines : kThreads / 32;
  while (!col_dense && lines > 1 && lines * k > kThreads * kLoadsAtOnce * 4) lines /= 2;
  side = {
      source,
      {copy, {reinterpret_cast<LineNote*>(static_cast<char*>(copy.data) + copy_bytes), source.count > 1 ? notes : 0}},
      lines,
      Divisor::of(notes / lines)};
  return nullptr;
}

}  // namespace

Status narrow(const Launch& launch, const Job& job, NarrowOperand& a, NarrowOperand& b) {
  Params params;
  FUSEDOPS_TRY(prepare_side(launch, job.a, job.k, params.a));
  FUSEDOPS_TRY(prepare_side(launch, job.b, job.k, params.b));
  a = params.a.target, b = params.b.target;
  params.k = job.k;
  params.blocks_of_a = job.a.count * params.a.blocks_per_matrix.value;
  const unsigned blocks = params.blocks_of_a + job.b.count * params.b.blocks_per_matrix.value;
  return launch_kernel<narrow_kernel>(launch, {blocks, kThreads}, params);
}

}  // namespace fusedops::hopper
