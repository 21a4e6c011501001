// The shared epilogue on several values at a time, so that its branches are paid once for all of them.
#pragma once

#include "../common/epilogue.cuh"
#include "job.h"
#include "ptx.cuh"

namespace fusedops {

// Bias and slope for the columns index(i), with all the loads in flight together.
template <int kCount, typename Index>
__device__ __forceinline__ void load_many_terms(ColumnTerms (&terms)[kCount], const Epilogue& epilogue, int64_t batch,
                                                Index index) {
  uint32_t bits[2][kCount];
  const Vector* vectors[] = {&epilogue.bias, &epilogue.alpha};
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) {
    const Vector& vector = *vectors[i / kCount];
    const int64_t offset = batch * vector.batch_stride + index(i % kCount) * vector.stride;
    uint32_t& own = bits[i / kCount][i % kCount] = 0;
    if (vector.data && vector.dtype == DType::kFloat32) own = static_cast<const uint32_t*>(vector.data)[offset];
    if (vector.data && vector.dtype != DType::kFloat32) own = static_cast<const uint16_t*>(vector.data)[offset];
  }
  const auto decode = [](const Vector& vector, uint32_t own, float absent) {
    if (!vector.data) return absent;
    if (vector.dtype == DType::kFloat16) return unpack_float16(own).x;
    return __uint_as_float(vector.dtype == DType::kFloat32 ? own : own << 16);
  };
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    terms[i] = {decode(epilogue.bias, bits[0][i], kNoBias), decode(epilogue.alpha, bits[1][i], epilogue.slope)};
  }
}

// Whether a cheaper formula serves a result that is rounded to either half type.
__device__ constexpr bool has_half_form(Activation activation) {
  return activation != Activation::kNone && activation != Activation::kPRelu && activation != Activation::kRelu;
}

// Turns the sums `v` into outputs. `place` knows where the thread's values lie:
//   terms(i), add_c(z, i), gate(v), which multiplies by the up product if there is one, and store(v, preactivation).
template <int kCount, typename Place>
__device__ __forceinline__ void finish_values(const Epilogue& epilogue, float (&v)[kCount], bool padding, Place& place) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) v[i] = scale_and_bias(epilogue, v[i], place.terms(i));
  if (epilogue.c.data) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) v[i] = place.add_c(v[i], i);
  }
  // A loop, so that the code of the stores stands once.
#pragma unroll 1
  for (int preactivation = epilogue.preactivation != nullptr; preactivation >= 0; --preactivation) {
    if (!preactivation) {
      with_activation(epilogue.activation, [&](auto tag) {
        constexpr Activation kActivation = decltype(tag)::value;
        if (has_half_form(kActivation) && epilogue.out.dtype != DType::kFloat32) {
#pragma unroll
          for (int i = 0; i < kCount; ++i) v[i] = activate<kActivation, __half>(v[i], 0.0f);
        } else {
#pragma unroll
          for (int i = 0; i < kCount; ++i) v[i] = activate<kActivation>(v[i], place.terms(i).slope);
        }
      });
      place.gate(v);
    }
    if (padding) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) v[i] = 0.0f;
    }
    place.store(v, preactivation);
  }
}

// Four neighbours in a row of an output with dense rows.
struct Quad {
  const Job& job;
  int64_t batch, row, col;
  ColumnTerms column_terms[4];
  float up[4];

  __device__ bool inside(int i) const { return col + i < job.right.extent; }

  __device__ void load_terms(int64_t terms_batch) {
    load_many_terms(column_terms, job.epilogue, terms_batch,
                    [&](int i) { return job.terms_along_rows ? row : min(col + i, job.right.extent - 1); });
  }

  __device__ ColumnTerms terms(int i) const { return column_terms[i]; }

  __device__ float add_c(float z, int i) const {
    return inside(i) ? fusedops::add_c(job.epilogue, z, batch, row, col + i) : z;
  }

  __device__ void gate(float (&v)[4]) const {
    if (!job.right.up) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] *= up[i];
  }

  __device__ void store(const float (&v)[4], bool preactivation) const {
    const Matrix& out = job.epilogue.out;
    with_element_type(out.dtype, [&](auto type) {
      using T = decltype(type);
      T* target = static_cast<T*>(preactivation ? job.epilogue.preactivation : out.data);
      target += batch * out.batch_stride + row * out.row_stride + col;
      if (job.out_layout != Layout::kRow || !inside(3)) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (inside(i)) target[i] = from_float<T>(v[i]);
        }
      } else if constexpr (sizeof(T) == 4) {
        *reinterpret_cast<float4*>(target) = {v[0], v[1], v[2], v[3]};
      } else {
        *reinterpret_cast<uint2*>(target) = {pack<T>(v[0], v[1]), pack<T>(v[2], v[3])};
      }
    });
  }
};

}  // namespace fusedops
