// Launches the AscendC kernels from torch. The planning is Python's, in ops/_native/ascend.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cstring>
#include <optional>

#include "kernels/arguments.h"
#include "torch_npu/csrc/core/npu/NPUFormat.h"
#include "torch_npu/csrc/core/npu/NPUGuard.h"
#include "torch_npu/csrc/core/npu/NPUStream.h"
#include "torch_npu/csrc/framework/OpCommand.h"

// CANN generates these from the kernels' signatures.
#include "aclrtlaunch_fusedops_elementwise.h"
#include "aclrtlaunch_fusedops_matmul_bfloat16.h"
#include "aclrtlaunch_fusedops_matmul_float16.h"
#include "aclrtlaunch_fusedops_matmul_float32.h"

namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// The formats in which a tensor's strides describe its memory. Others, such as FRACTAL_NZ, are tiled.
bool is_plain(const Tensor& tensor) {
  const int64_t format = at_npu::native::get_npu_format(tensor);
  return format == ACL_FORMAT_ND || format == ACL_FORMAT_NCHW || format == ACL_FORMAT_NHWC ||
         format == ACL_FORMAT_NCDHW;
}

OptionalTensor unpacked(const Tensor& tensor) {
  if (is_plain(tensor)) return std::nullopt;
  const c10_npu::NPUGuard guard(tensor.device());
  return at_npu::native::npu_format_cast(tensor, ACL_FORMAT_ND);
}

void* address(const OptionalTensor& tensor, c10::Device device) {
  if (!tensor) return nullptr;
  TORCH_CHECK(tensor->device() == device, "fusedops: expected a tensor on ", device, ", got ", tensor->device());
  TORCH_CHECK(is_plain(*tensor), "fusedops: a tensor in a private format reached an Ascend kernel");
  return tensor->data_ptr();
}

template <typename Arguments>
Arguments arguments_in(const Tensor& bytes) {
  TORCH_CHECK(bytes.is_cpu() && bytes.is_contiguous() && bytes.nbytes() == sizeof(Arguments),
              "fusedops: the Ascend library was built from other sources than this package; reinstall it");
  Arguments arguments;
  std::memcpy(&arguments, bytes.const_data_ptr(), sizeof(arguments));
  return arguments;
}

// torch-npu issues work from a queue on another thread. Going through it keeps the launch in order with PyTorch's own
// ops without waiting for them. The closure runs later, so it holds copies; the stream's order keeps the memory valid.
template <typename Launcher, typename Arguments, typename... Pointers>
void enqueue(const char* name, Launcher launcher, int64_t blocks, Arguments arguments, Pointers... pointers) {
  const aclrtStream stream = c10_npu::getCurrentNPUStream().stream(/*need_empty=*/false);
  at_npu::native::OpCommand::RunOpApi(name, [=]() mutable -> int {
    return static_cast<int>(launcher(static_cast<uint32_t>(blocks), stream, pointers..., &arguments));
  });
}

void matmul(const Tensor& a, const Tensor& b, const OptionalTensor& bias, const OptionalTensor& alpha,
            const OptionalTensor& c, const Tensor& out, const OptionalTensor& preactivation, int64_t blocks,
            int64_t workspace_bytes, const Tensor& arguments) {
  const c10::Device device = out.device();
  const c10_npu::NPUGuard guard(device);
  const auto launcher = a.scalar_type() == at::kHalf       ? aclrtlaunch_fusedops_matmul_float16
                        : a.scalar_type() == at::kBFloat16 ? aclrtlaunch_fusedops_matmul_bfloat16
                                                           : aclrtlaunch_fusedops_matmul_float32;
  const Tensor workspace = at::empty({workspace_bytes}, out.options().dtype(at::kByte));
  enqueue("fusedops_matmul", launcher, blocks, arguments_in<MatmulArguments>(arguments), address(a, device),
          address(b, device), address(bias, device), address(alpha, device), address(c, device), address(out, device),
          address(preactivation, device), workspace.data_ptr());
}

void elementwise(const Tensor& x, const OptionalTensor& y, const Tensor& out, int64_t blocks, const Tensor& arguments) {
  const c10::Device device = out.device();
  const c10_npu::NPUGuard guard(device);
  enqueue("fusedops_elementwise", aclrtlaunch_fusedops_elementwise, blocks,
          arguments_in<ElementwiseArguments>(arguments), address(x, device), address(y, device), address(out, device));
}

}  // namespace

TORCH_LIBRARY(fusedops_ascend, library) {
  library.def("unpacked(Tensor tensor) -> Tensor?");
  library.def(
      "matmul(Tensor a, Tensor b, Tensor? bias, Tensor? alpha, Tensor? c, Tensor(a!) out, Tensor(b!)? preactivation, "
      "int blocks, int workspace_bytes, Tensor arguments) -> ()");
  library.def("elementwise(Tensor x, Tensor? y, Tensor(a!) out, int blocks, Tensor arguments) -> ()");
}

TORCH_LIBRARY_IMPL(fusedops_ascend, PrivateUse1, library) {
  library.impl("unpacked", unpacked);
  library.impl("matmul", matmul);
  library.impl("elementwise", elementwise);
}
