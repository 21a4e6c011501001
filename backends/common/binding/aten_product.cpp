// The library's product on ROCm. It is PyTorch's own, so that it gets PyTorch's choice of hipBLASLt or rocBLAS. The
// stable ABI cannot pass aten a scale or read the TF32 switch, so it goes through an op in ops/_native/rocm.py.
#ifndef FUSEDOPS_CUDA

#include "../library_plan.h"
#include "binding.h"

namespace fusedops {

Status library_product(const LibraryProduct& product, const Context& context) {
  const int32_t device_type = context.device < 0 ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  const auto view = [&](const Matrix& matrix, int64_t rows, int64_t cols) {
    const int64_t sizes[] = {product.batch, rows, cols};
    const int64_t strides[] = {matrix.batch_stride, matrix.row_stride, matrix.col_stride};
    AtenTensorHandle handle = nullptr;
    aoti_torch_create_tensor_from_blob(matrix.data, 3, sizes, strides, 0, binding::torch_dtype(matrix.dtype),
                                       device_type, context.device, &handle);
    return handle ? binding::Tensor(handle) : binding::Tensor();
  };
  binding::Tensor a = view(product.a, product.m, product.k), b = view(product.b, product.k, product.n);
  binding::Tensor out = view(product.out, product.m, product.n);
  if (!a || !b || !out) return "torch failed to view the operands";

  const auto give = [](binding::Tensor& tensor) { return reinterpret_cast<StableIValue>(tensor.release()); };
  const double scale = product.scale;
  StableIValue stack[] = {give(a), give(b), give(out), 0, product.allow_tf32};
  std::memcpy(&stack[3], &scale, sizeof scale);
  const AOTITorchError error = torch_call_dispatcher("fusedops_rocm::product", "", stack, TORCH_ABI_VERSION);
  return error ? "PyTorch's own product failed; its message is on standard error" : nullptr;
}

}  // namespace fusedops

#endif
