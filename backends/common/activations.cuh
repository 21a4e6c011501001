// The activation functions and their derivatives, on float32 values. Every CUDA and ROCm kernel uses these.
// `Result` is the type that the caller will round to: a half type permits a cheaper formula.
#pragma once

#include <type_traits>

#include "numeric.cuh"

namespace fusedops {

constexpr float kLog2E = 1.44269504f;

// One instruction each, good to about 1 ulp. Both flush subnormals.
#ifdef __CUDA_ARCH__
__device__ __forceinline__ float hardware_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float hardware_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#elif defined(__HIP_DEVICE_COMPILE__) && __clang_major__ >= 17
__device__ __forceinline__ float hardware_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
__device__ __forceinline__ float hardware_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
#else
__device__ __forceinline__ float hardware_exp2(float x) { return exp2f(x); }
__device__ __forceinline__ float hardware_reciprocal(float x) { return 1.0f / x; }
#endif

template <typename Result = float>
__device__ __forceinline__ float sigmoid(float z) {
  if constexpr (sizeof(Result) == 2) {
    // Scaling both sides of the fraction by 2^-16 keeps bfloat16's subnormal results from being flushed.
    return 0x1p-16f * hardware_reciprocal(0x1p-16f + hardware_exp2(fmaf(z, -kLog2E, -16.0f)));
  } else {
    // exp(-|z|) cannot overflow, which keeps the lower tail's relative accuracy down into the subnormals.
    const float tail = expf(-fabsf(z));
    const float numerator = z >= 0.0f ? 1.0f : tail;
    const float reciprocal = hardware_reciprocal(1.0f + tail);
    // One Newton step removes the errors of the sum and of the reciprocal.
    const float quotient = numerator * reciprocal;
    return fmaf(fmaf(-quotient, tail, numerator - quotient), reciprocal, quotient);
  }
}

template <typename Result = float>
__device__ __forceinline__ float hyperbolic_tangent(float z) {
  if constexpr (sizeof(Result) == 2) {
    // The closed form cancels near 0, where two terms of the series do. Both are within 2^-18 of the result.
    const float closed_form = fmaf(hardware_reciprocal(1.0f + hardware_exp2(2.0f * kLog2E * z)), -2.0f, 1.0f);
    const float series = z * fmaf(z * z, -1.0f / 3.0f, 1.0f);
    return fabsf(z) < 0.0625f ? series : closed_form;
  } else {
    return tanhf(z);
  }
}

// The coefficients run from the highest power down.
template <typename... Floats>
__device__ __forceinline__ float polynomial(float x, float sum, Floats... coefficients) {
  ((sum = fmaf(sum, x, coefficients)), ...);
  return sum;
}

// The standard normal distribution function, from minimax fits of log2(cdf(-x)) that keep falling past their end at 6.
// The tail is within 2^-17 of itself; in float32 (tools/fit_normal_cdf.py), within about (1 + x^2) * 2^-22 too.
template <typename Result = float>
__device__ __forceinline__ float normal_cdf(float z) {
#ifndef __CUDA_ARCH__
  // gfx90a has no literal operands, and would spill the longer fit's coefficients.
  if constexpr (sizeof(Result) == 4) return 0.5f * erfcf(-0.70710678f * z);
#endif
  float exponent;
  if constexpr (sizeof(Result) == 2) {
    exponent = polynomial(fabsf(z), -1.79376627e-6f, 6.07259135e-5f, -9.23184096e-4f, 8.47684219e-3f, -5.38909324e-2f,
                          -0.458541602f, -1.15121436f, -1.0f);
  } else {
    exponent = polynomial(fabsf(z), -2.16448797e-8f, 6.74245996e-7f, -8.9878431e-6f, 6.49566646e-5f, -2.40374429e-4f,
                          -8.02240247e-5f, 7.0422492e-3f, -5.25027476e-2f, -0.45920223f, -1.151106f, -1.0f);
  }
  const float tail = hardware_exp2(exponent);
  return z > 0.0f ? 1.0f - tail : tail;
}

// GELU's tanh approximation is z * sigmoid(z * (kGeluLinear + kGeluCubic * z^2)).
constexpr float kGeluLinear = 1.59576912f, kGeluCubic = 0.0713548163f;

template <typename Result>
__device__ __forceinline__ float gelu_tanh_gate(float z) {
  return sigmoid<Result>(z * fmaf(z * z, kGeluCubic, kGeluLinear));
}

template <Activation kActivation, typename Result = float>
__device__ __forceinline__ float activate(float z, float slope) {
  if constexpr (kActivation == Activation::kPRelu) return z > 0.0f ? z : slope * z;
  if constexpr (kActivation == Activation::kRelu) return z < 0.0f ? 0.0f : z;  // NaN passes
  if constexpr (kActivation == Activation::kGelu) return z * normal_cdf<Result>(z);
  if constexpr (kActivation == Activation::kGeluTanh) return z * gelu_tanh_gate<Result>(z);
  if constexpr (kActivation == Activation::kSilu) return z * sigmoid<Result>(z);
  if constexpr (kActivation == Activation::kTanh) return hyperbolic_tangent<Result>(z);
  if constexpr (kActivation == Activation::kSigmoid) return sigmoid<Result>(z);
  return z;
}

// grad * activation'(z). `saved` is z or the output, by needs_preactivation().
template <Activation kActivation, typename Result = float>
__device__ __forceinline__ float backpropagate(float grad, float saved, float slope) {
  if constexpr (kActivation == Activation::kPRelu) return saved > 0.0f ? grad : slope * grad;
  if constexpr (kActivation == Activation::kRelu) return saved <= 0.0f ? 0.0f : grad;
  if constexpr (kActivation == Activation::kTanh) return grad * fmaf(-saved, saved, 1.0f);
  if constexpr (kActivation == Activation::kSigmoid) return grad * (saved * (1.0f - saved));
  if constexpr (kActivation == Activation::kGelu) {
    const float density = 0.39894228f * hardware_exp2(-0.5f * kLog2E * saved * saved);
    return grad * fmaf(saved, density, normal_cdf<Result>(saved));
  }
  if constexpr (kActivation == Activation::kGeluTanh) {
    const float gate = gelu_tanh_gate<Result>(saved);
    return grad * fmaf(saved * gate * (1.0f - gate), fmaf(saved * saved, 3.0f * kGeluCubic, kGeluLinear), gate);
  }
  if constexpr (kActivation == Activation::kSilu) {
    const float gate = sigmoid<Result>(saved);
    return grad * (gate * fmaf(saved, 1.0f - gate, 1.0f));
  }
  return grad;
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
  if (activation == Activation::kGeluTanh) return body(ActivationTag<Activation::kGeluTanh>{});
  body(ActivationTag<Activation::kGelu>{});
}

}  // namespace fusedops
