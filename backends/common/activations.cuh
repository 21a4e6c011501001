// The activation functions, on float32 values. Every CUDA and ROCm kernel uses these.
#pragma once

#include <type_traits>

#include "numeric.cuh"

namespace fusedops {

__device__ __forceinline__ float sigmoid(float z) {
  // exp(-|z|) cannot overflow, which keeps the lower tail's relative accuracy down into the subnormals.
  const float tail = expf(-fabsf(z));
  return __fdividef(z >= 0.0f ? 1.0f : tail, 1.0f + tail);
}

template <Activation kActivation>
__device__ __forceinline__ float activate(float z, float slope) {
  if constexpr (kActivation == Activation::kPRelu) return z > 0.0f ? z : slope * z;
  if constexpr (kActivation == Activation::kRelu) return z < 0.0f ? 0.0f : z;  // NaN passes
  if constexpr (kActivation == Activation::kGelu) return 0.5f * z * erfcf(-0.70710678f * z);
  if constexpr (kActivation == Activation::kSilu) return z * sigmoid(z);
  if constexpr (kActivation == Activation::kTanh) return tanhf(z);
  if constexpr (kActivation == Activation::kSigmoid) return sigmoid(z);
  return z;
}

template <Activation kActivation>
using ActivationTag = std::integral_constant<Activation, kActivation>;

// Calls `body` with the activation as a compile-time tag, so that one branch serves many values.
template <typename Body>
__device__ __forceinline__ void with_activation(Activation activation, Body body) {
  if (activation == Activation::kPRelu) return body(ActivationTag<Activation::kPRelu>{});
  if (activation == Activation::kNone) return body(ActivationTag<Activation::kNone>{});
  if (activation == Activation::kRelu) return body(ActivationTag<Activation::kRelu>{});
  if (activation == Activation::kSigmoid) return body(ActivationTag<Activation::kSigmoid>{});
  if (activation == Activation::kSilu) return body(ActivationTag<Activation::kSilu>{});
  if (activation == Activation::kTanh) return body(ActivationTag<Activation::kTanh>{});
  body(ActivationTag<Activation::kGelu>{});
}

}  // namespace fusedops
