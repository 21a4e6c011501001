// The AMD instructions that our kernels name, on the host model. Each exists only where the hardware has it.
#pragma once

#include <math.h>

#include <cstdint>

#include "wavefront.h"

namespace model {

enum class Format { kFloat16, kBFloat16, kFloat32 };

inline float flushed(float value, float smallest_normal = 0x1p-126f) {
  return fabsf(value) < smallest_normal ? copysignf(0.0f, value) : value;
}

// Not instrumented: it only touches its own arguments, and is most of the model's running time.
template <Format kFormat, LaneLayout kLayout, int kCount, typename Operand, typename Sums>
__attribute__((noinline, no_sanitize("address"))) Sums instruction(const Operand& a, const Operand& b, Sums sums) {
  static_assert(sizeof(Operand) == kCount * (kFormat == Format::kFloat32 ? 4 : 2), "wrong operand size");
  static_assert(sizeof(Sums) == (kLayout == LaneLayout::kMfma ? 16 : 32), "wrong number of sums");
  float values[2][kCount];
  for (int side = 0; side < 2; ++side) {
    for (int e = 0; e < kCount; ++e) {
      float& value = values[side][e];
      if constexpr (kFormat == Format::kFloat32) {
        value = side ? b : a;
      } else if constexpr (kFormat == Format::kFloat16) {
        value = (side ? b : a)[e];
      } else {
        uint16_t bits;  // as bits, since the host may have no arithmetic for this type
        __builtin_memcpy(&bits, reinterpret_cast<const char*>(side ? &b : &a) + 2 * e, 2);
        value = __builtin_bit_cast(float, uint32_t{bits} << 16);
      }
#ifdef __gfx90a__
      if (kFormat != Format::kFloat32) value = flushed(value, kFormat == Format::kFloat16 ? 0x1p-14f : 0x1p-126f);
#endif
    }
  }
  multiply_matrices(kLayout, values[0], values[1], kCount, reinterpret_cast<float*>(&sums));
  return sums;
}

}  // namespace model

#define MODEL_INSTRUCTION(format, layout, count, a, b, c) \
  model::instruction<model::Format::format, model::LaneLayout::layout, count>(a, b, c)

#define __builtin_amdgcn_readfirstlane(x) (x)  // only ever given a value that all lanes share
#define __builtin_amdgcn_sched_barrier(mask)
#define __builtin_amdgcn_exp2f(x) model::flushed(exp2f(x))
#define __builtin_amdgcn_rcpf(x) model::flushed(1.0f / model::flushed(x))

#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#define __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, c, ...) MODEL_INSTRUCTION(kFloat32, kMfma, 1, a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) MODEL_INSTRUCTION(kFloat16, kMfma, 4, a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) MODEL_INSTRUCTION(kBFloat16, kMfma, 4, a, b, c)
#endif
#ifdef __gfx950__
#define __builtin_amdgcn_mfma_f32_16x16x32_f16(a, b, c, ...) MODEL_INSTRUCTION(kFloat16, kMfma, 8, a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16(a, b, c, ...) MODEL_INSTRUCTION(kBFloat16, kMfma, 8, a, b, c)
#endif
#ifdef __gfx1100__
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c) MODEL_INSTRUCTION(kFloat16, kWmmaGfx11, 16, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c) MODEL_INSTRUCTION(kBFloat16, kWmmaGfx11, 16, a, b, c)
#endif
#ifdef __gfx1201__
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c) MODEL_INSTRUCTION(kFloat16, kWmmaGfx12, 8, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c) MODEL_INSTRUCTION(kBFloat16, kWmmaGfx12, 8, a, b, c)
#endif
