#include "tensor_map.h"

#include <cudaTypedefs.h>

#include <algorithm>

#include "../../common/numeric.cuh"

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

bool is_read_once(const Job& job, int tile_cols) {
  const Operand& left = job.left;
  const int64_t element = size_of(left.dtype), pitch = std::max(left.row_stride, left.col_stride) * element;
  return job.right.extent <= tile_cols && pitch % 128 == 0 && left.count * left.extent * job.depth * element > 24 << 20;
}

Status encode_operand(OperandCopy& copy, const Operand& operand, const Job& job, int extent, int block_depth,
                      int parts) {
  copy.col_dense = operand.layout == Layout::kCol;
  copy.batched = operand.count > 1;
  copy.slab_width = 128 / size_of(operand.dtype);
  copy.slabs = (copy.col_dense ? extent : block_depth) / copy.slab_width;
  copy.slab_rows = copy.col_dense ? block_depth : extent;
  const Matrix matrix = copy.col_dense ? transposed(operand) : static_cast<Matrix>(operand);
  const int64_t outer = copy.col_dense ? job.depth : operand.extent,
                inner = copy.col_dense ? operand.extent : job.depth;
  return encode_map(copy.map, matrix, operand.count, outer, inner, copy.slab_rows / parts, 128, job.tf32);
}

}  // namespace fusedops::hopper
