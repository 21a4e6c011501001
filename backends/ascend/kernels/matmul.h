// The fused product. A launch block is one cube core and two vector cores. Each vector core owns blocks of the output;
// it has the cube write a band of float32 sums to its scratch area, then finishes that band.
//
// On these chips a cube's result reaches a vector core through global memory either way. Taking whole bands from there,
// rather than base tiles through Iterate, works for any N and any order of tiles.
//
// The cube rounds as it accumulates, so K goes to it in slices, which keeps every chain of roundings short.
#pragma once

#include "epilogue.h"

namespace fusedops::ascend {

// The MDL template, which fills L1 many base tiles at a time. Without intrinsicsLimit, rows of over 65,535 elements
// are read wrongly. enUnitFlag lets a tile's sums leave while its last product still runs.
constexpr MatmulConfig kCubeConfig =
    GetMDLConfig(/*intrinsicsLimit=*/true, /*batchLoop=*/false, /*doMTE2Preload=*/0, /*isVecND2NZ=*/false,
                 /*isPerTensor=*/false, /*hasAntiQuantOffset=*/false, /*enUnitFlag=*/true);

template <typename T, bool kTransposed = false>
using InGlobalMemory = AscendC::MatmulType<AscendC::TPosition::GM, CubeFormat::ND, T, kTransposed>;

template <typename T, bool kTransposeA, bool kTransposeB>
class CubeProduct {
 public:
  // Every core must get as far as the registration, idle ones too. A cube core serves requests in it and returns there.
  __aicore__ inline static void run(const MatmulTensors& tensors, const MatmulArguments& arguments,
                                    TCubeTiling& tiling) {
    AscendC::TPipe pipe;
    Cube cube;
    REGIST_MATMUL_OBJ(&pipe, GetSysWorkSpacePtr(), cube, &tiling);
    const int64_t core = AscendC::GetBlockIdx();
    if (core >= arguments.cores) return;
    BandEpilogue epilogue(tensors, arguments, tiling);
    epilogue.init(pipe);
    // Matmul takes its row pitches from this shape: M or Ka for a, Kb or N for b, and the last for the sums.
    cube.SetOrgShape(kTransposeA ? arguments.a_pitch : tiling.M, kTransposeB ? tiling.N : arguments.b_pitch,
                     kTransposeA ? tiling.Ka : arguments.a_pitch, kTransposeB ? arguments.b_pitch : tiling.Kb,
                     tiling.singleCoreN);
    const int64_t sums = core * arguments.planes * plane_size(arguments, tiling);
    const int64_t across = ceil_div(tiling.N, tiling.singleCoreN);
    for (int64_t item = core; item < arguments.batch * tiling.usedCoreNum; item += arguments.cores) {
      const int64_t block = item % tiling.usedCoreNum;
      Band band{item / tiling.usedCoreNum, block / across * tiling.singleCoreM, block % across * tiling.singleCoreN, 0,
                0};
      band.columns = static_cast<int32_t>(smaller<int64_t>(tiling.N - band.column, tiling.singleCoreN));
      for (const int64_t end = smaller<int64_t>(band.row + tiling.singleCoreM, tiling.M); band.row < end;
           band.row += band.rows) {
        band.rows = static_cast<int32_t>(smaller<int64_t>(end - band.row, arguments.band_rows));
        multiply(cube, tensors, arguments, tiling, band, sums);
        epilogue.finish(band, sums);
        AscendC::PipeBarrier<PIPE_ALL>();  // the sums must have been read before the cube overwrites them
      }
    }
  }

 private:
  static constexpr uint8_t kOverwrite = 0, kAtomicAdd = 1;
  using Cube = AscendC::Matmul<InGlobalMemory<T, kTransposeA>, InGlobalMemory<T, kTransposeB>, InGlobalMemory<float>,
                               InGlobalMemory<float>, kCubeConfig>;

  __aicore__ inline static void multiply(Cube& cube, const MatmulTensors& tensors, const MatmulArguments& arguments,
                                         const TCubeTiling& tiling, const Band& band, int64_t sums) {
    const int64_t a = band.batch * arguments.a_batch_stride + band.row * (kTransposeA ? 1 : arguments.a_pitch);
    const int64_t b = band.batch * arguments.b_batch_stride + band.column * (kTransposeB ? arguments.b_pitch : 1);
    for (int64_t slice = 0, k = 0; k < arguments.depth; ++slice, k += tiling.singleCoreK) {
      cube.SetTensorA(global_tensor<T>(tensors.a, a + k * (kTransposeA ? arguments.a_pitch : 1)), kTransposeA);
      cube.SetTensorB(global_tensor<T>(tensors.b, b + k * (kTransposeB ? 1 : arguments.b_pitch)), kTransposeB);
      if (tiling.isBias && slice == 0) {
        cube.SetBias(global_tensor<float>(tensors.bias, band.column));
      } else {
        cube.DisableBias();
      }
      cube.SetTail(band.rows, band.columns,
                   static_cast<int32_t>(smaller<int64_t>(arguments.depth - k, tiling.singleCoreK)));
      // Only this core adds to its planes, one slice after another, so the atomic add gives the same bits every time.
      const int64_t plane = sums + slice % arguments.planes * plane_size(arguments, tiling);
      cube.IterateAll(global_tensor<float>(tensors.scratch, plane), slice < arguments.planes ? kOverwrite : kAtomicAdd);
      cube.End();
    }
  }
};

// One instance for each layout: with float32 inputs Matmul cannot choose a transpose at run time.
template <typename T>
__aicore__ inline void fused_matmul(const MatmulTensors& tensors, const MatmulArguments& arguments) {
  TCubeTiling tiling;
  static_assert(sizeof(tiling) == sizeof(arguments.tiling),
                "this CANN's TCubeTiling is not the 50 fields of 8.1 to 9.1");
  for (uint32_t field = 0; field < sizeof(tiling) / sizeof(int32_t); ++field) {
    reinterpret_cast<int32_t*>(&tiling)[field] = arguments.tiling[field];
  }
  if (arguments.transpose_a && arguments.transpose_b) {
    CubeProduct<T, true, true>::run(tensors, arguments, tiling);
  } else if (arguments.transpose_a) {
    CubeProduct<T, true, false>::run(tensors, arguments, tiling);
  } else if (arguments.transpose_b) {
    CubeProduct<T, false, true>::run(tensors, arguments, tiling);
  } else {
    CubeProduct<T, false, false>::run(tensors, arguments, tiling);
  }
}

}  // namespace fusedops::ascend

// Defines the kernel for one input type. CANN wants one kernel in a file and at most four Matmul objects in a kernel.
// Its generated entry takes the second last argument as the workspace, and passes on the part after the system's.
#define FUSEDOPS_MATMUL_KERNEL(name, T)                                                                    \
  extern "C" __global__ __aicore__ void name(GM_ADDR a, GM_ADDR b, GM_ADDR bias, GM_ADDR alpha, GM_ADDR c, \
                                             GM_ADDR out, GM_ADDR preactivation, GM_ADDR workspace,        \
                                             MatmulArguments arguments) {                                  \
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);                                                     \
    const fusedops::ascend::MatmulTensors tensors{a, b, bias, alpha, c, out, preactivation, workspace};    \
    fusedops::ascend::fused_matmul<T>(tensors, arguments);                                                 \
  }
