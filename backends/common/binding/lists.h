// Lists as the parameters and results of private ops.
#pragma once

#include <stdexcept>

#include "binding.h"

namespace fusedops::binding {

// The type for `T[]` in a schema.
template <typename T>
struct List : std::vector<T> {};

template <typename T>
List<T> unbox_list(StableIValue value) {
  const auto handle = reinterpret_cast<StableListHandle>(value);
  size_t size = 0;
  torch_list_size(handle, &size);
  List<T> list;
  list.reserve(size);
  for (size_t index = 0; index < size; ++index) {
    StableIValue item = 0;
    torch_list_get_item(handle, index, &item);
    list.push_back(detail::unbox<T>(item));
  }
  torch_delete_list(handle);  // which leaves its items to us
  return list;
}

#define FUSEDOPS_UNBOX_LIST(T)                                \
  template <>                                                 \
  inline List<T> detail::unbox<List<T>>(StableIValue value) { \
    return unbox_list<T>(value);                              \
  }
FUSEDOPS_UNBOX_LIST(Tensor)
FUSEDOPS_UNBOX_LIST(OptionalTensor)
FUSEDOPS_UNBOX_LIST(int64_t)
FUSEDOPS_UNBOX_LIST(double)
FUSEDOPS_UNBOX_LIST(bool)
#undef FUSEDOPS_UNBOX_LIST

inline void box(List<Tensor>&& results, StableIValue* stack) {
  StableListHandle handle;
  if (torch_new_list_reserve_size(results.size(), &handle)) throw std::runtime_error("torch failed to make a list");
  for (Tensor& result : results) torch_list_push_back(handle, reinterpret_cast<StableIValue>(result.release()));
  *stack = reinterpret_cast<StableIValue>(handle);
}

}  // namespace fusedops::binding
