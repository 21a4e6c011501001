// The library's product on CUDA. It goes straight to the cuBLAS that torch has loaded, on torch's handle, stream and
// workspace: through aten, the process's switches would decide about TF32 and half-precision partial sums.
#ifdef FUSEDOPS_CUDA

#include <string>

#include "../library_plan.h"
#include "binding.h"

namespace fusedops {
namespace {

// From cublas_api.h and library_types.h, so that the build needs no cuBLAS.
constexpr int kDataTypes[] = {/*CUDA_R_16F*/ 2, /*CUDA_R_16BF*/ 14, /*CUDA_R_32F*/ 0};
constexpr int kCompute32F = 68, kDefaultAlgorithm = -1;
constexpr int kTf32TensorOpMath = 3, kDisallowReducedPrecisionReduction = 16;

template <typename... Arguments>
int call(void* function, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

// BLAS's matrices have dense columns, or are marked as transposed.
struct BlasMatrix {
  BlasMatrix(const Matrix& matrix, int64_t rows, int64_t cols, bool transposes)
      : data(matrix.data), type(kDataTypes[int(matrix.dtype)]), stride(matrix.batch_stride) {
    const int64_t of_rows = row_pitch(matrix, rows, cols);
    pitch = of_rows ? of_rows : col_pitch(matrix, rows, cols);
    transposed = bool(of_rows) != transposes;
  }

  void* data;
  int type, pitch, transposed;
  long long stride;
};

}  // namespace

Status library_product(const LibraryProduct& product, const Context&) {
  static void* const get_handle = binding::find_gpu_function("torch_get_current_cuda_blas_handle");
  static void* const set_math_mode = binding::find_gpu_function("cublasSetMathMode");
  static void* const gemm = binding::find_gpu_function("cublasGemmEx");
  static void* const batched_gemm = binding::find_gpu_function("cublasGemmStridedBatchedEx");
  void* handle;
  if (call(get_handle, &handle)) return "torch failed to make a cuBLAS handle";

  // A result with dense rows is the transposed product, b^T @ a^T.
  const bool swap = row_pitch(product.out, product.m, product.n);
  BlasMatrix a(product.a, product.m, product.k, swap), b(product.b, product.k, product.n, swap);
  const BlasMatrix out(product.out, product.m, product.n, swap);
  int m = product.m, n = product.n;
  if (swap) std::swap(a, b), std::swap(m, n);
  const int k = product.k, batch = product.batch;
  const float beta = 0;

  // torch sets the mode afresh whenever it hands the handle out.
  int error = call(set_math_mode, handle, kDisallowReducedPrecisionReduction | product.allow_tf32 * kTf32TensorOpMath);
  if (!error && batch == 1) {
    error = call(gemm, handle, a.transposed, b.transposed, m, n, k, &product.scale, a.data, a.type, a.pitch, b.data,
                 b.type, b.pitch, &beta, out.data, out.type, out.pitch, kCompute32F, kDefaultAlgorithm);
  } else if (!error) {
    error = call(batched_gemm, handle, a.transposed, b.transposed, m, n, k, &product.scale, a.data, a.type, a.pitch,
                 a.stride, b.data, b.type, b.pitch, b.stride, &beta, out.data, out.type, out.pitch, out.stride, batch,
                 kCompute32F, kDefaultAlgorithm);
  }
  if (!error) return nullptr;
  thread_local std::string message;
  return (message = "cuBLAS failed with status " + std::to_string(error)).c_str();
}

}  // namespace fusedops

#endif
