#include "tensor_map.h"

#include <cudaTypedefs.h>

#include <algorithm>

namespace fusedops::hopper {
namespace {

// Asking the runtime spares us a link to the driver, so the library loads on machines without one.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

Status encode_map(CUtensorMap& map, const Matrix& matrix, int64_t count, int64_t outer, int64_t inner, int box_rows,
                  int box_bytes, bool round_to_tf32) {
  static const auto encode = find_encoder();
  if (!encode) return "the CUDA driver has no cuTensorMapEncodeTiled";
  const int element = size_of(matrix.dtype);
  const cuuint64_t sizes[] = {cuuint64_t(inner), cuuint64_t(outer), cuuint64_t(count)};
  // An axis of size 1 may have any stride in torch, but not here.
  const cuuint64_t unused_stride = ceil_div(inner * element, 16) * 16;
  const cuuint64_t strides[] = {outer > 1 ? matrix.row_stride * element : unused_stride,
                                count > 1 ? matrix.batch_stride * element : unused_stride};
  const cuuint32_t box[] = {cuuint32_t(box_bytes / element), cuuint32_t(box_rows), 1}, steps[] = {1, 1, 1};
  const CUtensorMapDataType type = element == 2    ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : round_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                                   : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  const CUresult result = encode(&map, type, 3, matrix.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? nullptr : "the CUDA driver refused a tensor map";
}

Status encode_operand(Slabs& copy, CUtensorMap& map, const Operand& operand, const Job& job, const OperandTile& tile) {
  const int element = size_of(operand.dtype);
  const bool col_dense = copy.col_dense = is_col_dense(operand.layout);
  const int extent =
      tile.may_be_stale && tile.parts == 1 ? std::min<int64_t>(tile.extent, operand.extent) : tile.extent;
  const int box_rows = col_dense ? tile.block_k : extent;
  copy.block_k = tile.block_k;
  copy.slab_width = 128 / element;
  copy.slabs = ceil_div(col_dense ? extent : tile.block_k, copy.slab_width);
  copy.slab_rows = col_dense ? tile.block_k : tile.extent;
  copy.bytes = copy.slabs * box_rows * 128;

  Matrix matrix = col_dense ? transposed(operand) : static_cast<Matrix>(operand);
  const int64_t outer = col_dense ? job.k : operand.extent, inner = col_dense ? operand.extent : job.k;
  int64_t count = operand.count;
  // It must be read in whole cache lines, and be too large to stay in L2 until another call.
  copy.read_once =
      tile.readers == 1 && matrix.row_stride * element % 128 == 0 && count * outer * inner * element > 24 << 20;
  // Matrix number i is then the rows from row i on, so that what lies before a group reads as zero.
  if (job.groups_along_k) matrix.batch_stride = matrix.row_stride, count = outer;
  copy.batched = count > 1;
  if (!is_aligned(operand.layout)) return nullptr;
  return encode_map(map, matrix, count, outer, inner, box_rows / tile.parts, 128, job.tf32);
}

}  // namespace fusedops::hopper
