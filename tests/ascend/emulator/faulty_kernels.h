// Two small kernels that are correct until asked for a fault by name, to show what the emulation rejects.
#pragma once

#include <string_view>

#include "kernel_operator.h"
#include "lib/matmul_intf.h"

namespace faulty {

using namespace AscendC;

inline GlobalTensor<float> floats_at(GM_ADDR data, int64_t offset = 0) {
  GlobalTensor<float> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<float*>(data) + offset);
  return tensor;
}

// Each core doubles the positive values among its own 64 floats.
inline void vector_kernel(std::string_view fault, GM_ADDR data) {
  TPipe pipe;
  TQue<TPosition::VECIN, 1> in;
  TQue<TPosition::VECOUT, 1> out;
  TBuf<TPosition::VECCALC> scratch, mask;
  pipe.InitBuffer(in, 2, 256);
  pipe.InitBuffer(out, 2, 256);
  pipe.InitBuffer(scratch, fault == "buffers_too_large" ? 184 * 1024 : 512);
  pipe.InitBuffer(mask, 32);
  const int64_t first = fault == "shared_output" ? 0 : GetBlockIdx() * 64 + (fault == "global_overrun");
  DataCopyExtParams copy{1, 256, 0, 0, 0};
  if (fault == "too_many_rows") copy.blockCount = 4096;
  if (fault == "row_too_long") copy.blockLen = 1 << 21;
  if (fault == "part_of_an_element") copy.blockLen = 254;
  if (fault == "rows_not_padded") copy = {16, 16, 0, 0, 0};

  LocalTensor<float> x = in.AllocTensor<float>(), twice = scratch.Get<float>();
  if (fault == "no_free_buffer") in.AllocTensor<float>(), in.AllocTensor<float>();
  DataCopyPad(x, floats_at(data, first), copy, DataCopyPadExtParams<float>());
  if (fault != "queue_skipped" && fault != "empty_queue") in.EnQue(x);
  if (fault == "queue_too_deep") in.EnQue(in.AllocTensor<float>());
  if (fault != "queue_skipped" && fault != "still_queued") x = in.DeQue<float>();
  if (fault == "use_after_free") in.FreeTensor(x);
  Muls(twice[fault == "misaligned"], x, 2.0f, fault == "local_overrun" ? 72 : 64);
  CompareScalar(mask.Get<uint8_t>(), x, 0.0f, CMPMODE::GT, fault == "ragged_compare" ? 40 : 64);
  if (fault != "no_barrier") PipeBarrier<PIPE_V>();
  if (fault == "partial_overlap") Adds(twice[8], twice, 1.0f, 64);
  if (fault == "early_scalar_read") twice.GetValue(0);
  LocalTensor<float> y = out.AllocTensor<float>();
  if (fault == "wrong_rounding") Cast(y.ReinterpretCast<bfloat16_t>(), x, RoundMode::CAST_NONE, 64);
  Select(y, mask.Get<uint8_t>(), twice, x, SELMODE::VSEL_TENSOR_TENSOR_MODE, 64);
  if (fault == "wrong_queue") out.FreeTensor(x);
  if (fault != "leak") in.FreeTensor(x);
  if (fault == "double_free") in.FreeTensor(x);
  out.EnQue(y);
  y = out.DeQue<float>();
  DataCopyPad(floats_at(data, first), y, copy);
  if (fault == "overwrite_during_copy") PipeBarrier<PIPE_V>(), Duplicate(y, 0.0f, 64);
  out.FreeTensor(y);
}

// Core 0 squares a 16 x 16 matrix twice, and reads the result each time.
inline void cube_kernel(std::string_view fault, GM_ADDR data, GM_ADDR workspace, TCubeTiling tiling) {
  using Type = MatmulType<TPosition::GM, CubeFormat::ND, float>;
  TPipe pipe;
  Matmul<Type, Type, Type, Type, CFG_MDL> cube;
  TQue<TPosition::VECIN, 1> in;
  if (fault == "idle_core_leaves" && GetBlockIdx() > 0) return;
  if (fault == "buffers_first") pipe.InitBuffer(in, 2, 1024);
  REGIST_MATMUL_OBJ(&pipe, fault == "user_workspace" ? workspace : GetSysWorkSpacePtr(), cube, &tiling);
  if (GetBlockIdx() > 0) return;
  pipe.InitBuffer(in, 2, 1024);
  if (fault == "long_rows") cube.SetOrgShape(16, 16, 65536, 16);
  for (int round = 0; round < 2; ++round) {
    cube.SetTensorA(floats_at(data), fault == "undeclared_transpose");
    cube.SetTensorB(floats_at(data));
    if (fault == "undeclared_bias") cube.SetBias(floats_at(data));
    if (fault == "late_shape") cube.SetOrgShape(16, 16, 16, 16);
    if (fault == "tail_too_large") cube.SetTail(17, 16, 16);
    cube.IterateAll(floats_at(workspace, fault == "system_workspace" ? -256 : 0));
    if (fault != "no_end") cube.End();
    LocalTensor<float> sums = in.AllocTensor<float>();
    DataCopyPad(sums, floats_at(workspace), DataCopyExtParams{1, 1024, 0, 0, 0}, DataCopyPadExtParams<float>());
    in.EnQue(sums);
    sums = in.DeQue<float>();
    in.FreeTensor(sums);
    if (fault != "sums_overwritten") PipeBarrier<PIPE_ALL>();
  }
}

}  // namespace faulty
