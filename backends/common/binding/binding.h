// What every binding file needs: tensors, a call's device context, and registration. It uses torch's C shim alone, so
// one binary serves every torch from 2.10 on.
//
// These ops are private and have no autograd. They check only what keeps memory safe, and refuse by returning None;
// Python then says what is wrong.
#pragma once

#define TORCH_TARGET_VERSION 0x020a000000000000
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/c/shim.h>

#include <array>
#include <cstring>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "../abi.h"

namespace fusedops::binding {

constexpr int kMaxDims = 64;  // torch's own limit for most ops

// Sizes or strides, with no allocation.
struct Dims {
  Dims() {}
  Dims(std::initializer_list<int64_t> list) : Dims(list.begin(), list.size()) {}
  Dims(const int64_t* first, int64_t length) : count(length) { std::memcpy(values, first, length * sizeof(int64_t)); }
  Dims(const Dims& other) : Dims(other.values, other.count) {}
  void push_back(int64_t value) { values[count++] = value; }
  int64_t& operator[](int64_t index) { return values[index]; }
  int64_t operator[](int64_t index) const { return values[index]; }

  int64_t count = 0;
  int64_t values[kMaxDims];
};

// The strides of a contiguous tensor, or of one whose last two axes are stored the other way round.
Dims dense_strides(const Dims& sizes, bool transposed = false);

int32_t torch_dtype(DType dtype);

// A function of torch's GPU library, or of one that it links. It is looked up at run time, so that our library also
// loads under a CPU build of torch. Throws if there is none.
void* find_gpu_function(const char* name);

// The shim swallows the allocator's exception. Python knows this text, and raises torch.OutOfMemoryError for it.
struct OutOfMemory : std::runtime_error {
  explicit OutOfMemory(size_t bytes)
      : runtime_error("out of memory: tried to allocate " + std::to_string(bytes) + " bytes") {}
};

struct Device {
  int32_t type, index;
  bool operator==(const Device& other) const { return type == other.type && index == other.index; }
};

// Owns a tensor handle and holds its description. Default-constructed, it is None.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(AtenTensorHandle handle);

  explicit operator bool() const { return handle_.value; }
  AtenTensorHandle handle() const { return handle_.value; }
  AtenTensorHandle release() { return std::exchange(handle_.value, nullptr); }

  // A negative axis counts from the end.
  int64_t size(int64_t axis) const { return sizes[axis < 0 ? axis + dim : axis]; }
  int64_t stride(int64_t axis) const { return strides[axis < 0 ? axis + dim : axis]; }
  int64_t numel() const;
  // Whether kernels on `where` may touch its elements.
  bool usable_on(Device where) const { return device == where && dim < kMaxDims && (data || numel() == 0); }

  void* data = nullptr;
  int64_t dim = 0;
  int64_t* sizes = nullptr;
  int64_t* strides = nullptr;
  int32_t scalar_type = -1;    // torch's code, such as aoti_torch_dtype_int32()
  std::optional<DType> dtype;  // empty unless it is one of ours
  Device device = {};

 private:
  struct Handle {
    Handle(AtenTensorHandle handle = nullptr) : value(handle) {}
    Handle(Handle&& other) noexcept : value(std::exchange(other.value, nullptr)) {}
    Handle& operator=(Handle&& other) noexcept { return std::swap(value, other.value), *this; }
    ~Handle() {
      if (value) aoti_torch_delete_tensor_object(value);
    }
    AtenTensorHandle value;
  } handle_;
};

// The parameter type for `Tensor?` in a schema.
struct OptionalTensor : Tensor {
  using Tensor::Tensor;
};

// Makes a device current for its lifetime, and lends a backend that device's stream and allocator.
class Call {
 public:
  explicit Call(Device device);
  Call(const Call&) = delete;
  ~Call();

  Tensor empty(const Dims& sizes, const Dims& strides, int32_t scalar_type) const;
  Tensor empty(const Dims& sizes, const Dims& strides, DType dtype) const {
    return empty(sizes, strides, torch_dtype(dtype));
  }
  // A new tensor of the given sizes and strides that holds `source`, broadcast.
  Tensor copy(const Tensor& source, const Dims& sizes, const Dims& strides) const;

  const Context* context() const { return &context_; }
  // Throws unless a backend's function succeeded.
  void check(Status status) const;

 private:
  static void* allocate(void* owner, size_t bytes);

  Device device_;
  DeviceGuardHandle guard_ = nullptr;
  Context context_;
  std::vector<Tensor> scratch_;
  size_t refused_bytes_ = 0;
};

// A bias or slopes for `n` columns on `device`, in `input`'s dtype or float32; a single value if `may_repeat`. It is
// absent for None, and empty for a tensor that does not fit.
std::optional<Vector> column_vector(const Tensor& tensor, int64_t n, DType input, Device device, bool may_repeat);

namespace detail {

using BoxedKernel = void (*)(StableIValue*, uint64_t, uint64_t);
bool register_kernel(const char* schema, BoxedKernel kernel);

template <typename T>
T unbox(StableIValue value) {
  if constexpr (std::is_same_v<T, Tensor>) {
    return Tensor(reinterpret_cast<AtenTensorHandle>(value));
  } else if constexpr (std::is_same_v<T, OptionalTensor>) {
    if (!value) return {};
    const auto* box = reinterpret_cast<StableIValue*>(value);
    const auto handle = reinterpret_cast<AtenTensorHandle>(*box);
    delete box;
    return OptionalTensor(handle);
  } else {
    static_assert(std::is_same_v<T, int64_t> || std::is_same_v<T, double> || std::is_same_v<T, bool>);
    T scalar;
    std::memcpy(&scalar, &value, sizeof(T));
    return scalar;
  }
}

inline void box(Tensor&& result, StableIValue* stack) {
  *stack =
      result ? reinterpret_cast<StableIValue>(new StableIValue(reinterpret_cast<StableIValue>(result.release()))) : 0;
}

template <size_t kCount>
void box(std::array<Tensor, kCount>&& results, StableIValue* stack) {
  for (Tensor& result : results) box(std::move(result), stack++);
}

template <typename Result, typename... Parameters, size_t... kIndex>
void call_unboxed(Result (*function)(Parameters...), StableIValue* stack, std::index_sequence<kIndex...>) {
  box(function(unbox<std::decay_t<Parameters>>(stack[kIndex])...), stack);
}

template <typename Result, typename... Parameters>
void call_unboxed(Result (*function)(Parameters...), StableIValue* stack) {
  call_unboxed(function, stack, std::index_sequence_for<Parameters...>{});
}

}  // namespace detail

// Registers `function` as a private op. Its parameters are Tensor, OptionalTensor, int64_t, double or bool. It returns
// a Tensor or a std::array of them, each `Tensor?` in the schema.
#define FUSEDOPS_BIND(function, signature)                                            \
  static const bool function##_is_bound = fusedops::binding::detail::register_kernel( \
      #function signature,                                                            \
      [](StableIValue* stack, uint64_t, uint64_t) { fusedops::binding::detail::call_unboxed(function, stack); })

}  // namespace fusedops::binding
