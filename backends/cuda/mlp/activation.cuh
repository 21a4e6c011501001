// The activations of a chain's forward pass.
#pragma once

#include "../../common/activations.cuh"
#include "tile.cuh"

namespace fusedops::mlp {

// activate(), but for Hopper's own tanh where the result is a half type. PTX promises only 11 bits of that instruction;
// on Hopper it is within 2^-16 of the result for every float32 input.
template <Activation kActivation, typename T>
__device__ __forceinline__ float activate_in_chain(float z, float slope) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (kActivation == Activation::kTanh && sizeof(T) == 2) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(z));
    return z;
  }
#endif
  if constexpr (kActivation == Activation::kRelu) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(z));
    return z;
  }
  return activate<kActivation, T>(z, slope);
}

// pack() of two values' ReLU, in one instruction. NaN passes.
template <typename T>
__device__ __forceinline__ uint32_t pack_relu(float first, float second) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
  }
  return bits;
}

template <Activation kActivation, typename T>
__device__ __forceinline__ Span<T> activate_span(Span<float>& z, const Span<float>& slopes = {}) {
  if constexpr (kActivation == Activation::kRelu && sizeof(T) == 2) {
    Span<T> result;
    unrolled<kSpanPairs>([&](int j) { result.pairs[j] = pack_relu<T>(z[2 * j], z[2 * j + 1]); });
    return result;
  } else {
    unrolled<kSpanValues>([&](int i) { z[i] = activate_in_chain<kActivation, T>(z[i], slopes[i]); });
    return rounded<T>(z);
  }
}

template <Activation kActivation, typename T>
__device__ __noinline__ Span<T> call_activate_span(Span<float> z) {
  return activate_span<kActivation, T>(z);
}

// out = activation(z), rounded, over the first `spans` spans. z is worked on in place, and in float32 may be `out`.
template <typename T, int kSpans>
__device__ __forceinline__ void activate_tile(Tile<T, kSpans>& out, Tile<float, kSpans>& z, int spans,
                                              Activation activation, uint32_t slopes) {
  with_activation(activation, [&](auto tag) {
    constexpr Activation kActivation = decltype(tag)::value;
    // The longest are called, not unrolled into every span.
    constexpr bool kIsLong = kActivation == Activation::kGelu || kActivation == Activation::kGeluTanh ||
                             (kActivation == Activation::kSilu && sizeof(T) == 4);
    unrolled<kSpans>(spans, [&](int s) {
      if constexpr (kIsLong) {
        out.spans[s] = call_activate_span<kActivation, T>(z.spans[s]);
      } else {
        out.spans[s] = activate_span<kActivation, T>(z.spans[s], broadcast(slopes, s));
      }
    });
  });
}

}  // namespace fusedops::mlp
