// What the stable ABI cannot do: replace aten's kernels, and put a node in autograd's graph. This folder uses torch's
// C++ interface, and so makes a library for one version of torch. It only calls the binding's private ops. Under any
// other torch, Python does the same work, at some microseconds more for each call.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "../../abi.h"

namespace fusedops::versioned {

using torch::jit::Stack;

// By a name such as "aten::mm.out".
inline c10::OperatorHandle find_op(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  const std::string overload = name.substr(std::min(dot + 1, name.size()));
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(), overload.c_str());
}

// The op's results.
template <typename... Arguments>
Stack call(const c10::OperatorHandle& op, Arguments&&... arguments) {
  Stack stack;
  stack.reserve(sizeof...(arguments));
  torch::jit::push(stack, std::forward<Arguments>(arguments)...);
  op.callBoxed(stack);
  return stack;
}

inline bool allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

}  // namespace fusedops::versioned
