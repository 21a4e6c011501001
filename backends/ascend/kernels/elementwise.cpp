// tanh, sigmoid and add. The vector cores take chunks in turn.
#include "arguments.h"
#include "vector_core.h"

extern "C" __global__ __aicore__ void fusedops_elementwise(GM_ADDR x, GM_ADDR y, GM_ADDR out,
                                                           ElementwiseArguments arguments) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace fusedops::ascend;
  using fusedops::DType;
  AscendC::TPipe pipe;
  VectorCore core;
  core.init(pipe);
  const auto activation = static_cast<fusedops::Activation>(arguments.activation);
  const auto out_dtype = static_cast<DType>(arguments.out_dtype);
  const int64_t stride = static_cast<int64_t>(arguments.cores) * kChunk;
  for (int64_t first = AscendC::GetBlockIdx() * kChunk; first < arguments.count; first += stride) {
    const Chunk chunk{1, static_cast<int32_t>(smaller<int64_t>(arguments.count - first, kChunk))};
    const Floats z = core.values();
    core.load(z, Place{x, static_cast<DType>(arguments.x_dtype), first, 0}, chunk);
    if (activation != fusedops::Activation::kNone) {
      core.activations(chunk).apply(activation, z, out_dtype);
    } else if (y != nullptr) {
      core.load(core.spare(), Place{y, static_cast<DType>(arguments.y_dtype), first, 0}, chunk);
      core.lanes(chunk).add(z, z, core.spare());
    } else {
      core.lanes(chunk).add(z, z, arguments.addend);
    }
    core.store(Place{out, out_dtype, first, 0}, z, chunk);
  }
}
