// The boundary between the torch binding and a backend: plain structs in, a status out.
// Sizes and strides count elements. No torch, CUDA or HIP header is needed on either side.
#pragma once

#include <cstddef>
#include <cstdint>

#define FUSEDOPS_EXPORT extern "C" __attribute__((visibility("default")))

namespace fusedops {

enum class DType : int32_t { kFloat16, kBFloat16, kFloat32 };

enum class Activation : int32_t { kNone, kPRelu, kRelu, kGelu, kSilu, kTanh, kSigmoid, kGeluTanh };

// Null on success, else a message that stays valid until the thread's next call.
using Status = const char*;

// Where a call runs. The caller has made `device` current.
struct Context {
  int32_t device;
  void* stream;
  // Uninitialised device memory, 256-byte aligned, that is the call's own in stream order. Null when memory is
  // exhausted: the backend then returns a status, and the binding raises the allocator's error.
  void* (*allocate)(void* owner, size_t bytes);
  void* owner;
};

// A batch of matrices with any non-negative strides. `data` is null when an optional one is absent.
struct Matrix {
  void* data;
  int64_t batch_stride, row_stride, col_stride;
  DType dtype;
};

// One value for each output column; stride 0 repeats a single value. `data` is null when absent.
struct Vector {
  const void* data;
  int64_t stride;
  int64_t batch_stride;  // from one batch or group to the next
  DType dtype;
};

// z = scale * product + bias + beta * c;  out = activation(z).
struct Epilogue {
  Activation activation;
  float scale, beta;
  float slope;  // PReLU's slope where `alpha` is absent
  Vector bias, alpha;
  Matrix c;
  Matrix out;           // dense along rows or along columns; the inputs' dtype or float32
  void* preactivation;  // if not null, receives z with the dtype and strides of `out`
};

// out[batch, m, n] from a[batch, m, k] @ b[batch, k, n]. batch, m and n are positive; k may be 0.
struct MatmulProblem {
  int64_t batch, m, n, k;
  Matrix a, b;  // of one dtype
  Epilogue epilogue;
  bool allow_tf32;
};

// Optional parts of a product, for backends that export fusedops_matmul_extended.
struct MatmulExtension {
  // Gating: out = activation(z) * (a @ b_up). b_up has the shape and dtype of b. Excludes `c`.
  Matrix b_up;
  void* up_product;  // takes a @ b_up, laid out and aligned as `out`; given exactly if `preactivation` is
  // Grouping (batch is 1): rows [offsets[g - 1], offsets[g]) of `a` meet matrix g of b, b_up, bias and alpha. Each
  // offset is clamped between the one before it and m. Rows past the last offset are zero in every output.
  const int32_t* offsets;
  int32_t groups;
  // Gathering: row i of the product reads row row_index[i] of `a`, or zeros if that is outside [0, source_rows).
  const int64_t* row_index;
  int64_t source_rows;
};

}  // namespace fusedops

// How many usable devices the backend's runtime sees; 0 where there is no driver.
FUSEDOPS_EXPORT int32_t fusedops_device_count();

FUSEDOPS_EXPORT fusedops::Status fusedops_matmul(const fusedops::MatmulProblem* problem,
                                                 const fusedops::Context* context);

// ROCm has gating only.
FUSEDOPS_EXPORT fusedops::Status fusedops_matmul_extended(const fusedops::MatmulProblem* problem,
                                                          const fusedops::MatmulExtension* extension,
                                                          const fusedops::Context* context);
