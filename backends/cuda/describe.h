// From the ABI's matrices to a Job's operands and epilogue.
#pragma once

#include "../common/numeric.cuh"
#include "job.h"

namespace fusedops {

inline Layout layout_of(const Matrix& matrix, int64_t count, int64_t rows, int64_t cols, const void* twin = nullptr) {
  const int64_t vector = 16 / size_of(matrix.dtype);
  const auto steps_aligned = [&](int64_t size, int64_t stride, int64_t least) {
    return size <= 1 || (stride % vector == 0 && stride >= least);
  };
  const bool starts_aligned =
      (reinterpret_cast<uintptr_t>(matrix.data) | reinterpret_cast<uintptr_t>(twin)) % 16 == 0 &&
      steps_aligned(count, matrix.batch_stride, 1);
  // An axis of one element is dense whatever its stride.
  const bool dense_rows = matrix.col_stride == 1 || cols <= 1, dense_cols = matrix.row_stride == 1 || rows <= 1;
  const bool is_column = cols == 1 && rows > 1 && dense_cols;
  if (starts_aligned && dense_rows && steps_aligned(rows, matrix.row_stride, cols)) return Layout::kRow;
  if (starts_aligned && dense_cols && steps_aligned(cols, matrix.col_stride, rows)) return Layout::kCol;
  if (dense_rows && !is_column) return Layout::kRowUnaligned;
  return dense_cols ? Layout::kColUnaligned : Layout::kStrided;
}

// `matrix` is [batch, extent, K].
inline Operand operand_of(Matrix matrix, int64_t batch, int64_t extent, int64_t k, void* up = nullptr) {
  const int64_t count = matrix.batch_stride ? batch : 1;
  const Layout layout = layout_of(matrix, count, extent, k, up);
  const int64_t lengths = is_col_dense(layout) ? matrix.col_stride | extent : matrix.row_stride | k;
  const uintptr_t bytes = (lengths | matrix.batch_stride) * size_of(matrix.dtype) |
                          reinterpret_cast<uintptr_t>(matrix.data) | reinterpret_cast<uintptr_t>(up);
  return {matrix, count, extent, layout, layout != Layout::kStrided && bytes % 4 == 0, up};
}

// The job for a problem, without its operands.
inline Job job_of(const MatmulProblem& problem) {
  Job job{};
  job.batch = problem.batch;
  job.k = problem.k;
  // cuBLAS multiplies vectors in full float32 even where TF32 is allowed, and we must be as accurate.
  job.tf32 =
      problem.allow_tf32 && problem.a.dtype == DType::kFloat32 && problem.m > 1 && problem.n > 1 && problem.k > 1;
  Epilogue& epilogue = job.epilogue = problem.epilogue;
  // No activation is PReLU with slope 1, which has the fast epilogue.
  if (epilogue.activation != Activation::kPRelu) epilogue.alpha = {}, epilogue.slope = 1.0f;
  if (epilogue.activation == Activation::kNone) epilogue.activation = Activation::kPRelu;
  job.out_layout = layout_of(epilogue.out, problem.batch, problem.m, problem.n, epilogue.preactivation);
  // A single column is best stored as what the caller thinks it is: rows of one element.
  if (problem.n == 1 && is_col_dense(job.out_layout)) job.out_layout = Layout::kRowUnaligned;
  job.vectors_along_rows = lie_along_rows(has_vectors(epilogue), false, job.out_layout);
  return job;
}

// Makes the job compute the transposed product.
inline void swap_sides(Job& job) {
  std::swap(job.a, job.b);
  job.swapped = true;
  job.epilogue.out = transposed(job.epilogue.out);
  job.epilogue.c = transposed(job.epilogue.c);
  job.out_layout = transposed(job.out_layout);
  job.vectors_along_rows = lie_along_rows(has_vectors(job.epilogue), true, job.out_layout);
}

}  // namespace fusedops
