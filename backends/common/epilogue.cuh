// What happens to a finished sum: bias, addend, activation, one rounding. Shared by CUDA and ROCm.
#pragma once

#include "activations.cuh"

namespace fusedops {

// The one bias that changes no value, not even a zero's sign.
constexpr float kNoBias = -0.0f;

struct BiasAlpha {
  float bias, slope;
};

__device__ __forceinline__ float load_vector(const Vector& vector, int64_t batch, int64_t col, float absent) {
  if (!vector.data) return absent;
  return load_as_float(vector.data, vector.dtype, batch * vector.batch_stride + col * vector.stride);
}

__device__ __forceinline__ BiasAlpha load_bias_alpha(const Epilogue& epilogue, int64_t batch, int64_t col) {
  return {load_vector(epilogue.bias, batch, col, kNoBias), load_vector(epilogue.alpha, batch, col, epilogue.slope)};
}

__host__ __device__ inline int64_t offset_of(const Matrix& matrix, int64_t batch, int64_t row, int64_t col) {
  return batch * matrix.batch_stride + row * matrix.row_stride + col * matrix.col_stride;
}

__device__ __forceinline__ float scale_and_bias(const Epilogue& epilogue, float product, BiasAlpha bias_alpha) {
  return fmaf(epilogue.scale, product, bias_alpha.bias);
}

__device__ __forceinline__ float add_c(const Epilogue& epilogue, float z, float c) { return fmaf(epilogue.beta, c, z); }

// The whole epilogue for one element. `gate` multiplies the activation's result.
__device__ __forceinline__ void finish_element(const Epilogue& epilogue, float product, BiasAlpha bias_alpha,
                                               int64_t batch, int64_t row, int64_t col, float gate = 1.0f) {
  float z = scale_and_bias(epilogue, product, bias_alpha);
  const Matrix& c = epilogue.c;
  if (c.data) z = add_c(epilogue, z, load_as_float(c.data, c.dtype, offset_of(c, batch, row, col)));
  const int64_t offset = offset_of(epilogue.out, batch, row, col);
  if (epilogue.preactivation) store_from_float(epilogue.preactivation, epilogue.out.dtype, offset, z);
  with_activation(epilogue.activation, [&](auto tag) { z = activate<decltype(tag)::value>(z, bias_alpha.slope); });
  store_from_float(epilogue.out.data, epilogue.out.dtype, offset, z * gate);
}

}  // namespace fusedops
