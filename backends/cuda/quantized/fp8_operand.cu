#include "fp8_operand.h"

#include <cuda_fp8.h>

#include "../../common/pack.cuh"
#include "../ptx.cuh"
#include "../scheduler.cuh"

namespace fusedops::hopper {
namespace {

constexpr int kThreads = 256, kWidth = 8;  // a thread takes kWidth neighbours from each of kPasses blocks of K
constexpr int kPasses = 4, kLanesPerRow = kFp8BlockK / kWidth, kRows = kThreads / kLanesPerRow;
constexpr uint32_t kInfinity = 0x7f800000;

struct Params {
  Operand source;
  Fp8Rows target;
  int k, padded_k;
  Divisor spans;  // thread blocks along a row
};

template <typename T>
__device__ __forceinline__ Pack<T, kWidth> load(const Params& params, int64_t row, int k) {
  const Operand& source = params.source;
  const T* first = static_cast<const T*>(source.data) + row * source.row_stride + k * source.col_stride;
  const int count = row < source.extent ? params.k - k : 0;
  Pack<T, kWidth> pack = {};
  if (source.layout == Layout::kRow && count >= kWidth) {
    pack.load(first);
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) pack.words[i / 2] |= uint32_t{bits_as<uint16_t>(first[i * source.col_stride])} << i % 2 * 16;
    }
  }
  return pack;
}

// The least power of two that brings `largest`, the bits of a magnitude, to 448 or less. Scaling by it is exact.
__device__ __forceinline__ uint32_t scale_for(uint32_t largest) {
  return max(static_cast<int>((largest + 0x1fffff) >> 23) - 8, 1) << 23;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) quantize_kernel(const __grid_constant__ Params params) {
  uint32_t span = blockIdx.x;
  const int64_t row = int64_t{params.spans.take(span)} * kRows + threadIdx.x / kLanesPerRow;
  const int first = span * kPasses * kFp8BlockK + threadIdx.x % kLanesPerRow * kWidth;
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  Pack<T, kWidth> packs[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) packs[pass] = load<T>(params, row, first + pass * kFp8BlockK);
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int k = first + pass * kFp8BlockK;
    uint32_t largest = 0;
#pragma unroll
    for (const uint32_t word : packs[pass].words) largest = __vmaxu2(largest, word & 0x7fff7fff);
#pragma unroll
    for (int lanes = 1; lanes < kLanesPerRow; lanes *= 2) {
      largest = __vmaxu2(largest, __shfl_xor_sync(kWholeWarp, largest, lanes));
    }
    largest = __float_as_uint(to_float(bits_as<T>(static_cast<uint16_t>(max(largest >> 16, largest & 0xffff)))));
    uint32_t scale = scale_for(largest);
    float v[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) v[i] = packs[pass][i] * __uint_as_float(0x7f000000 - scale);
    // e4m3 has no infinity: the scale carries it, or a NaN, and the codes say where it was.
    if (largest >= kInfinity) {
      scale = largest;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) v[i] = isinf(packs[pass][i]) ? copysignf(1.0f, packs[pass][i]) : 0.0f;
    }
    if (row >= params.target.padded_rows || k >= params.padded_k) continue;
    *reinterpret_cast<uint2*>(params.target.codes + row * params.padded_k + k) = {
        __nv_fp8x4_e4m3(float4{v[0], v[1], v[2], v[3]}).__x, __nv_fp8x4_e4m3(float4{v[4], v[5], v[6], v[7]}).__x};
    if (k % kFp8BlockK == 0)
      params.target.scales[int64_t{k / kFp8BlockK} * params.target.padded_rows + row] = __uint_as_float(scale);
  }
}

}  // namespace

Status quantize_to_fp8(const Launch& launch, const Operand& source, int64_t k, Fp8Rows& result) {
  const int64_t blocks = ceil_div(k, kFp8BlockK), rows = ceil_div(source.extent, 4) * 4;
  void* memory;
  FUSEDOPS_TRY(launch.scratch(rows * blocks * (kFp8BlockK + sizeof(float)), memory));
  uint8_t* codes = static_cast<uint8_t*>(memory);
  result = {codes, reinterpret_cast<float*>(codes + rows * blocks * kFp8BlockK), int(rows)};
  const uint32_t spans = ceil_div(blocks, kPasses);
  const Params params{source, result, int(k), int(blocks * kFp8BlockK), Divisor::of(spans)};
  const Geometry geometry{static_cast<unsigned>(ceil_div(rows, kRows) * spans), kThreads};
  return source.dtype == DType::kBFloat16 ? launch_kernel<quantize_kernel<__nv_bfloat16>>(launch, geometry, params)
                                          : launch_kernel<quantize_kernel<__half>>(launch, geometry, params);
}

}  // namespace fusedops::hopper
