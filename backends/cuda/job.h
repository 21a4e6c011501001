// A product as the kernels see it: out[rows, cols] = A[rows, K] @ B[cols, K]^T.
#pragma once

#include <algorithm>

#include "../common/abi.h"

namespace fusedops {

// The most that 32-bit coordinates reach, with room for a last tile. TMA and the offsets of groups use them.
constexpr int64_t kMax32BitExtent = INT32_MAX - 512;

// Which axis of a matrix is dense, and whether every run along it starts on 16 bytes.
enum class Layout : int32_t { kRow, kCol, kRowUnaligned, kColUnaligned, kStrided };

constexpr bool is_aligned(Layout layout) { return layout == Layout::kRow || layout == Layout::kCol; }
constexpr bool is_col_dense(Layout layout) { return layout == Layout::kCol || layout == Layout::kColUnaligned; }

constexpr Layout transposed(Layout layout) {
  if (layout == Layout::kStrided) return layout;
  if (is_aligned(layout)) return layout == Layout::kRow ? Layout::kCol : Layout::kRow;
  return is_col_dense(layout) ? Layout::kRowUnaligned : Layout::kColUnaligned;
}

constexpr Matrix transposed(const Matrix& matrix) {
  return {matrix.data, matrix.batch_stride, matrix.col_stride, matrix.row_stride, matrix.dtype};
}

// Bytes from one row of a repacked operand to the next. Long rows start on cache lines, which TMA reads fastest.
constexpr int64_t repacked_pitch(int64_t row_bytes) {
  const int64_t unit = row_bytes >= 512 ? 128 : row_bytes > 16 ? 32 : 16;
  return (row_bytes + unit - 1) / unit * unit;
}

// An input [count, extent, K]. Layout::kRow means that it is dense along K.
struct Operand : Matrix {
  int64_t count;  // distinct matrices: 1 when the batch shares one
  int64_t extent;
  Layout layout;
  bool in_words;  // every run along its dense axis starts and ends on four bytes
  void* up;       // B operand of a gated product: a second matrix with the same strides
};

inline bool has_vectors(const Epilogue& epilogue) { return epilogue.bias.data || epilogue.alpha.data; }

// Bias and alpha index the tile's rows in a swapped product. Absent ones run along the dense axis, which is quickest.
constexpr bool lie_along_rows(bool has_vectors, bool swapped, Layout out) {
  return has_vectors ? swapped : is_col_dense(out);
}

// The group that a row of tiles belongs to; see group_spans.cu.
struct alignas(16) GroupSpan {
  int32_t group;       // `groups` for the rows after the last one, and -1 past the last tile
  int32_t begin, end;  // the group's rows
  int32_t first_tile;  // and the first of its rows of tiles
};

struct Job {
  int64_t batch, k;
  Operand a, b;
  const int32_t* offsets;  // grouped products: see MatmulExtension
  const GroupSpan* spans;
  int32_t groups;
  bool groups_along_k;  // as in fusedops_grouped_outer; each group is then a matrix of the batch
  bool swapped;         // A is the caller's b, so groups lie along the columns
  Epilogue epilogue;
  void* up_product;           // see MatmulExtension
  const float* up_in_memory;  // an up product, laid out as the result, that an earlier launch has left
  Layout out_layout;
  bool vectors_along_rows;  // see lie_along_rows
  bool tf32;
  bool follows_repack;  // the last launch was a repack of A that gates the next
};

constexpr bool groups_along_rows(const Job& job) { return job.offsets && !job.groups_along_k && !job.swapped; }

// Of the axis that the offsets divide.
constexpr int64_t grouped_extent(const Job& job) {
  return job.groups_along_k ? job.k : job.swapped ? job.b.extent : job.a.extent;
}

// Each group may leave a tile part empty, but none wholly.
constexpr int64_t most_group_tiles(const Job& job, int tile_extent) {
  return std::min((grouped_extent(job) + tile_extent - 1) / tile_extent + job.groups, grouped_extent(job));
}

// What a job stores. All are laid out as the result is.
enum Part { kResult, kPreactivation, kUpProduct };

constexpr void* data_of(const Job& job, int part) {
  return part == kResult ? job.epilogue.out.data : part == kPreactivation ? job.epilogue.preactivation : job.up_product;
}

}  // namespace fusedops
