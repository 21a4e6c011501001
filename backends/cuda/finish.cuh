// The shared epilogue on several values at a time, so that its branches are paid once for all of them.
#pragma once

#include "../common/epilogue.cuh"
#include "job.h"
#include "ptx.cuh"

namespace fusedops {

// Bias and slope for several columns. Loading does not wait for memory; only decoding does.
template <int kCount>
class VectorBits {
 public:
  template <typename Index>
  __device__ __forceinline__ void load(const Epilogue& epilogue, int64_t batch, Index column) {
    load(bias_, epilogue.bias, batch, column);
    load(slope_, epilogue.alpha, batch, column);
  }

  __device__ __forceinline__ void decode(const Epilogue& epilogue, BiasAlpha (&vectors)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      vectors[i] = {decode(bias_[i], epilogue.bias, kNoBias), decode(slope_[i], epilogue.alpha, epilogue.slope)};
    }
  }

 private:
  template <typename Index>
  static __device__ __forceinline__ void load(uint32_t (&bits)[kCount], const Vector& vector, int64_t batch,
                                              Index column) {
    const auto load_as = [&](auto element) {
      const auto* data = static_cast<const decltype(element)*>(vector.data) + batch * vector.batch_stride;
#pragma unroll
      for (int i = 0; i < kCount; ++i) bits[i] = data[column(i) * vector.stride];
    };
    if (vector.data) vector.dtype == DType::kFloat32 ? load_as(uint32_t{}) : load_as(uint16_t{});
  }

  static __device__ float decode(uint32_t bits, const Vector& vector, float absent) {
    const float widened = __uint_as_float(bits << (vector.dtype == DType::kFloat32 ? 0 : 16));
    return !vector.data ? absent : vector.dtype == DType::kFloat16 ? unpack_float16(bits).x : widened;
  }

  uint32_t bias_[kCount] = {}, slope_[kCount] = {};
};

// For kernels whose extents fit 32 bits.
__device__ inline int last_vector_index(const Job& job) {
  return (job.vectors_along_rows ? job.a.extent : job.b.extent) - 1;
}

__device__ __forceinline__ void prefetch_vectors(const Epilogue& epilogue, int64_t batch, int64_t column) {
  for (const Vector* vector : {&epilogue.bias, &epilogue.alpha}) {
    const int64_t offset = (batch * vector->batch_stride + column * vector->stride) * size_of(vector->dtype);
    if (vector->data) prefetch_l2(static_cast<const char*>(vector->data) + offset);
  }
}

// The output elements that a thread holds: kGroups groups of kRows runs of kRun neighbours in a row.
template <int kGroups, int kGroupStep, int kRows, int kRowStep, int kRun>
struct Patch {
  static constexpr int kCount = kGroups * kRows * kRun;

  int64_t batch, row, col;  // of the first
  int rows, cols;           // how many exist from there on

  static __device__ constexpr int row_of(int i) { return i / kRun % kRows * kRowStep; }
  static __device__ constexpr int col_of(int i) { return i / (kRun * kRows) * kGroupStep + i % kRun; }

  // Calls body(i, address, whether the element exists). Addresses come by additions, as products of 64 bits are slow.
  template <typename T, typename Body>
  __device__ __forceinline__ void walk(const Matrix& matrix, T* data, Body body) const {
    T* group = data + offset_of(matrix, batch, row, col);
    T *line, *element;
    int rows = this->rows, cols = this->cols;
    asm volatile("" : "+r"(rows), "+r"(cols));  // else every predicate is worked out early, walk or no walk
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i % (kRun * kRows) == 0) line = group, group += kGroupStep * matrix.col_stride;
      if (i % kRun == 0) element = line, line += kRowStep * matrix.row_stride;
      body(i, element, row_of(i) < rows && col_of(i) < cols);
      element += matrix.col_stride;
    }
  }

  __device__ __forceinline__ void store(const Job& job, const float (&v)[kCount], int part) const {
    const Matrix& out = job.epilogue.out;
    with_element_type(out.dtype, [&](auto type) {
      using T = decltype(type);
      T* data = static_cast<T*>(data_of(job, part));
      if constexpr (kRun == 4 && kGroups == 1) {
        if (job.out_layout == Layout::kRow && cols >= 4) {
          return walk(out, data, [&](int i, T* target, bool exists) {
            if (i % 4 != 0 || !exists) return;
            if constexpr (sizeof(T) == 4) {
              *reinterpret_cast<float4*>(target) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
            } else {
              *reinterpret_cast<uint2*>(target) = {pack<T>(v[i], v[i + 1]), pack<T>(v[i + 2], v[i + 3])};
            }
          });
        }
      }
      walk(out, data, [&](int i, T* target, bool exists) { store_if(exists, target, v[i]); });
    });
  }
};

template <int kCount>
__device__ __forceinline__ void clear(float (&v)[kCount]) {
#pragma unroll
  for (float& value : v) asm volatile("mov.f32 %0, 0f00000000;" : "=f"(value));  // so that callers branch, not select
}

// Whether a cheaper formula serves a result that is rounded to either half type.
__device__ constexpr bool has_half_form(Activation activation) {
  return activation != Activation::kNone && activation != Activation::kPRelu && activation != Activation::kRelu;
}

// Turns the accumulators `v` of a patch into outputs. The kernel supplies
//   for_each_bias_alpha(body), which calls body(i, epilogue vectors of value i);  fetch_up(v), which gives a gated
//   job's up product; and store(v, part).
template <bool kMayGate, typename Patch, typename ForEachBiasAlpha, typename FetchUp, typename Store>
__device__ __forceinline__ void finish_values(const Job& job, const Patch& patch, float (&v)[Patch::kCount],
                                              bool padding, ForEachBiasAlpha for_each_bias_alpha, FetchUp fetch_up,
                                              Store store) {
  const Epilogue& epilogue = job.epilogue;
  const auto update = [&](auto function) {
#pragma unroll
    for (int i = 0; i < Patch::kCount; ++i) v[i] = function(v[i]);
  };
  for_each_bias_alpha([&](int i, BiasAlpha bias_alpha) { v[i] = scale_and_bias(epilogue, v[i], bias_alpha); });
  if (epilogue.c.data) {
    with_element_type(epilogue.c.dtype, [&](auto type) {
      using T = const decltype(type);
      patch.walk(epilogue.c, static_cast<T*>(epilogue.c.data), [&](int i, T* source, bool exists) {
        v[i] = add_c(epilogue, v[i], to_float(load_if(exists, source)));
      });
    });
  }
  const bool gated = kMayGate && job.b.up;
  // A loop, so that the code of the stores stands once.
#pragma unroll 1
  for (int part = !epilogue.preactivation ? kResult : gated ? kUpProduct : kPreactivation; part >= 0; --part) {
    if (part == kResult) {
      with_activation(epilogue.activation, [&](auto tag) {
        constexpr Activation kActivation = decltype(tag)::value;
        if constexpr (kActivation == Activation::kPRelu) {
          for_each_bias_alpha(
              [&](int i, BiasAlpha bias_alpha) { v[i] = activate<kActivation>(v[i], bias_alpha.slope); });
        } else if (has_half_form(kActivation) && epilogue.out.dtype != DType::kFloat32) {
          update([](float z) { return activate<kActivation, __half>(z, 0.0f); });
        } else {
          update([](float z) { return activate<kActivation>(z, 0.0f); });
        }
      });
    }
    float stored[Patch::kCount];
    if (gated && part != kPreactivation) {
      fetch_up(stored);
#pragma unroll
      for (int i = 0; i < Patch::kCount; ++i) stored[i] *= part == kResult ? v[i] : 1.0f;
    } else {
#pragma unroll
      for (int i = 0; i < Patch::kCount; ++i) stored[i] = v[i];
    }
    if (padding) clear(stored);
    store(stored, part);
  }
}

// kRows rows of four neighbouring columns, which a thread finishes by itself.
template <int kRows>
struct Quads : Patch<1, 0, kRows, 1, 4> {
  VectorBits<4> vector_bits;  // of its columns, or of its rows

  __device__ void load_vectors(const Job& job, int64_t vectors_batch) {
    const int64_t first = job.vectors_along_rows ? this->row : this->col;
    const int64_t last = (job.vectors_along_rows ? job.a.extent : job.b.extent) - 1;
    vector_bits.load(job.epilogue, vectors_batch, [&](int i) { return min(first + i, last); });
  }

  template <bool kMayGate, typename FetchUp>
  __device__ __forceinline__ void finish(const Job& job, float (&v)[4 * kRows], bool padding, FetchUp fetch_up) const {
    BiasAlpha vectors[4];
    vector_bits.decode(job.epilogue, vectors);
    const auto for_each_bias_alpha = [&](auto body) {
      if (job.vectors_along_rows) {
#pragma unroll
        for (int i = 0; i < 4 * kRows; ++i) body(i, vectors[i / 4]);
      } else {
#pragma unroll
        for (int i = 0; i < 4 * kRows; ++i) body(i, vectors[i % 4]);
      }
    };
    finish_values<kMayGate>(job, *this, v, padding, for_each_bias_alpha, fetch_up,
                            [&](const auto& values, int part) { this->store(job, values, part); });
  }
};

}  // namespace fusedops
