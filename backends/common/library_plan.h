// The library plan: the vendor's product with a float32 result, then one pass of ours for the epilogue. Shared by CUDA
// and ROCm.
#pragma once

#include "abi.h"

namespace fusedops {

// out = scale * (a @ b), summed in float32 and rounded once. `out` is float32 or has the inputs' dtype.
struct LibraryProduct {
  int64_t batch, m, n, k;
  Matrix a, b, out;
  float scale;
  bool allow_tf32;
};

// Defined by the binding, which can reach the library that torch has loaded.
Status library_product(const LibraryProduct& product, const Context& context);

// BLAS's leading dimension for a matrix with dense rows; 0 if it has none.
constexpr int64_t row_pitch(const Matrix& matrix, int64_t rows, int64_t cols) {
  const int64_t pitch = rows == 1 && matrix.row_stride < cols ? cols : matrix.row_stride;
  return (matrix.col_stride == 1 || cols == 1) && pitch >= cols && pitch <= INT32_MAX ? pitch : 0;
}

// The same for one with dense columns.
constexpr int64_t col_pitch(const Matrix& matrix, int64_t rows, int64_t cols) {
  return row_pitch({nullptr, 0, matrix.col_stride, matrix.row_stride}, cols, rows);
}

// Whether the library's own result is the answer, so that no pass is needed.
constexpr bool is_bare(const Epilogue& epilogue) {
  // With a scale of 0, BLAS would not read the operands, and so would lose their NaNs.
  return epilogue.activation == Activation::kNone && epilogue.scale != 0 && !epilogue.bias.data && !epilogue.c.data &&
         !epilogue.preactivation;
}

// How many rows of each matrix are multiplied at once. The two float32 products of a gated half result would take four
// times its size, so a large one goes in two parts.
constexpr int64_t library_rows_at_once(int64_t m, double result_elements, bool gated, DType out) {
  return gated && out != DType::kFloat32 && result_elements > 1 << 22 && m > 8 ? (m + 15) / 16 * 8 : m;
}

// For dense and gated products with k > 0.
Status run_library_plan(const MatmulProblem& problem, const MatmulExtension& extension, const Context& context);

}  // namespace fusedops

// Whether the planner expects our kernels to beat a library that does the whole problem, bias and activation included.
// Nothing is launched, and the result need not have its memory yet. CUDA only.
FUSEDOPS_EXPORT fusedops::Status fusedops_matmul_wins(const fusedops::MatmulProblem* problem,
                                                      const fusedops::Context* context, bool* wins);
