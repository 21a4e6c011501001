#include "binding.h"

#include <dlfcn.h>

#include <algorithm>

#ifndef FUSEDOPS_NAMESPACE
#define FUSEDOPS_NAMESPACE "fusedops_native"
#endif
#ifndef FUSEDOPS_DISPATCH_KEY
#define FUSEDOPS_DISPATCH_KEY "CUDA"  // ROCm builds of torch use it too
#endif

#ifdef FUSEDOPS_OLDEST_CAPABILITY
// CUDA cards older than this (80 is 8.0) have neither code nor PTX in the library.
FUSEDOPS_EXPORT int32_t fusedops_oldest_capability() { return FUSEDOPS_OLDEST_CAPABILITY; }
#endif

namespace fusedops::binding {
namespace {

const int32_t kTorchDTypes[] = {aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float32()};

void require(AOTITorchError error, const char* what) {
  if (error != AOTI_TORCH_SUCCESS) throw std::runtime_error(std::string("torch failed to ") + what);
}

void* current_stream(int32_t device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = reinterpret_cast<Getter>(find_gpu_function("aoti_torch_get_current_cuda_stream"));
  void* stream;
  require(getter(device, &stream), "find the current stream");
  return stream;
}

}  // namespace

void* find_gpu_function(const char* name) {
  for (const char* file : {"libtorch_cuda.so", "libtorch_hip.so"}) {
    void* library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
    if (void* function = library ? dlsym(library, name) : nullptr) return function;
  }
  throw std::runtime_error(std::string("this build of torch does not provide ") + name);
}

Dims dense_strides(const Dims& sizes, bool transposed) {
  Dims strides = sizes;
  const int64_t last = sizes.count - 1;
  int64_t stride = 1;
  for (int64_t step = 0; step <= last; ++step) {
    const int64_t axis = last - (transposed && last > 0 && step < 2 ? 1 - step : step);
    strides[axis] = stride;
    stride *= std::max<int64_t>(sizes[axis], 1);
  }
  return strides;
}

int32_t torch_dtype(DType dtype) { return kTorchDTypes[static_cast<int>(dtype)]; }

// A field whose query fails keeps its default, which makes the tensor unusable.
Tensor::Tensor(AtenTensorHandle handle) : handle_(handle) {
  if (aoti_torch_get_sizes(handle, &sizes) || aoti_torch_get_strides(handle, &strides)) return;
  aoti_torch_get_dim(handle, &dim);
  aoti_torch_get_dtype(handle, &scalar_type);
  aoti_torch_get_device_type(handle, &device.type);
  aoti_torch_get_device_index(handle, &device.index);
  torch_get_const_data_ptr(handle, const_cast<const void**>(&data));
  for (int index = 0; index < 3; ++index) {
    if (scalar_type == kTorchDTypes[index]) dtype = static_cast<DType>(index);
  }
}

int64_t Tensor::numel() const {
  int64_t count = 1;
  for (int64_t axis = 0; axis < dim; ++axis) count *= sizes[axis];
  return count;
}

Call::Call(Device device) : device_(device), context_{device.index, nullptr, allocate, this} {
  if (device.index < 0) return;  // the CPU has no streams
  context_.stream = current_stream(device.index);
  static const bool has_several_devices = fusedops_device_count() > 1;
  if (!has_several_devices) return;
  int32_t current;
  require(aoti_torch_get_current_device_index(&current), "find the current device");
  if (current != device.index) require(aoti_torch_create_device_guard(device.index, &guard_), "switch devices");
}

Call::~Call() {
  if (guard_) aoti_torch_delete_device_guard(guard_);
}

Tensor Call::empty(const Dims& sizes, const Dims& strides, int32_t scalar_type) const {
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(sizes.count, sizes.values, strides.values, scalar_type, device_.type, device_.index,
                               &handle) != AOTI_TORCH_SUCCESS) {
    size_t bytes = aoti_torch_dtype_element_size(scalar_type);
    for (int64_t axis = 0; axis < sizes.count; ++axis) bytes *= sizes[axis];
    throw OutOfMemory(bytes);
  }
  return Tensor(handle);
}

Tensor Call::copy(const Tensor& source, const Dims& sizes, const Dims& strides) const {
  Tensor result = empty(sizes, strides, source.scalar_type);
  require(aoti_torch_copy_(result.handle(), source.handle(), /*non_blocking=*/0), "copy an operand");
  return result;
}

void Call::check(Status status) const {
  if (!status) return;
  if (refused_bytes_) throw OutOfMemory(refused_bytes_);
  throw std::runtime_error(status);
}

// Scratch is freed when the call returns; the allocator reuses it only for later work on the same stream.
void* Call::allocate(void* owner, size_t bytes) {
  constexpr size_t kAlignment = 256;  // not every allocator that torch can use promises this much
  Call& call = *static_cast<Call*>(owner);
  try {
    call.scratch_.push_back(call.empty({static_cast<int64_t>(bytes + kAlignment)}, {1}, aoti_torch_dtype_uint8()));
  } catch (const std::exception&) {
    call.refused_bytes_ = bytes;
    return nullptr;
  }
  char* data = static_cast<char*>(call.scratch_.back().data);
  return data + -reinterpret_cast<uintptr_t>(data) % kAlignment;
}

std::optional<Vector> column_vector(const Tensor& tensor, int64_t n, DType input, Device device, bool may_repeat) {
  if (!tensor) return Vector{};
  if (!tensor.usable_on(device) || (tensor.dtype != input && tensor.dtype != DType::kFloat32)) return {};
  if (may_repeat && tensor.dim <= 1 && tensor.numel() == 1) return Vector{tensor.data, 0, 0, *tensor.dtype};
  if (tensor.dim != 1 || tensor.size(0) != n) return {};
  return Vector{tensor.data, tensor.stride(0), 0, *tensor.dtype};
}

// The registrations are never undone: the library stays loaded until the process ends.
bool detail::register_kernel(const char* schema, BoxedKernel kernel) {
  TorchLibraryHandle definitions, kernels;
  const std::string name(schema, std::strchr(schema, '('));
  return aoti_torch_library_init_fragment(FUSEDOPS_NAMESPACE, __FILE__, __LINE__, &definitions) == 0 &&
         aoti_torch_library_def(definitions, schema) == 0 &&
         aoti_torch_library_init_impl(FUSEDOPS_NAMESPACE, FUSEDOPS_DISPATCH_KEY, __FILE__, __LINE__, &kernels) == 0 &&
         torch_library_impl(kernels, name.c_str(), kernel, TORCH_ABI_VERSION) == 0;
}

}  // namespace fusedops::binding
