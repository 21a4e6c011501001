// How a launch stores its results: which epilogue runs, and the TMA unit's maps.
#pragma once

#include "../launch.h"
#include "../scheduler.cuh"
#include "tensor_map.h"
#include "unrolled.h"

namespace fusedops::hopper {

struct Output {
  bool staged;          // rows are dense, so stores go through a staging buffer
  bool bulk;            // and they are aligned, so the TMA unit can empty it
  bool whole_tiles;     // the unrolled form does all; else it leaves steps at the edges to the general one
  int unrolled;         // index into kUnrolled, or -1
  CUtensorMap maps[3];  // of each Part
};

// A view whose matrix number `end` is the `rows` rows of `matrix` before row `end`. A group's rows are then the last of
// a matrix, so that the TMA unit's clipping ends them. For stores only: a load that is clipped touches
// the view's first address, which need not be mapped.
inline Matrix by_group_ends(Matrix matrix, int64_t rows) {
  if (rows == 1) matrix.row_stride = 16;  // it may be anything, but is about to be followed
  if (matrix.data) matrix.data = static_cast<char*>(matrix.data) - rows * matrix.row_stride * size_of(matrix.dtype);
  matrix.batch_stride = matrix.row_stride;
  return matrix;
}

inline void store_by_group_ends(Job& job) {
  Epilogue& epilogue = job.epilogue;
  for (void** data : {&epilogue.preactivation, &job.up_product}) {
    Matrix matrix = epilogue.out;
    matrix.data = *data;
    *data = by_group_ends(matrix, job.a.extent).data;
  }
  for (Matrix* matrix : {&epilogue.out, &epilogue.c}) *matrix = by_group_ends(*matrix, job.a.extent);
  if (job.up_in_memory) job.up_in_memory -= job.a.extent * epilogue.out.row_stride;
}

template <typename S>
Status encode_output(Output& output, const Job& job, const Plan& plan) {
  const Epilogue& epilogue = job.epilogue;
  output.staged = S::kBuffers > 0 && !is_col_dense(job.out_layout);
  output.bulk = output.staged && job.out_layout == Layout::kRow;
  const Unrolled wanted{epilogue.activation,    store_for(job.out_layout),
                        job.vectors_along_rows, epilogue.preactivation != nullptr,
                        job.b.up != nullptr,    job.up_in_memory != nullptr};
  output.unrolled =
      epilogue.c.data ? -1 : find_unrolled(wanted, S::kSpec, job.out_layout, job.a.extent, size_of(epilogue.out.dtype));
  output.whole_tiles = wanted.store != Store::kCopied;
  if (!output.bulk) return nullptr;
  const int row_bytes = output.unrolled >= 0 ? 128 : 32 * size_of(epilogue.out.dtype);
  Matrix matrix = epilogue.out;
  const int64_t count = groups_along_rows(job) ? job.a.extent + 1 : job.batch * plan.slices;
  for (int part = kResult; part <= kUpProduct && (matrix.data = data_of(job, part)); ++part) {
    FUSEDOPS_TRY(encode_map(output.maps[part], matrix, count, job.a.extent, job.b.extent, 16, row_bytes));
  }
  return nullptr;
}

}  // namespace fusedops::hopper
