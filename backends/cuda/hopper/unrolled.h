// Branches cost a lone warp more than its arithmetic does, so the usual epilogues have straight-line code of their
// own. All others share a loop.
#pragma once

#include <iterator>

#include "../../common/abi.h"
#include "../kernel_table.h"

namespace fusedops::hopper {

enum class Store {
  kBulk,        // through a staging buffer and the TMA unit
  kCopied,      // through a staging buffer and the warp's own stores, for unaligned rows
  kTransposed,  // straight from the registers, for dense columns
};

struct Unrolled {
  Activation activation;
  Store store;
  bool saves_preactivation = false, gated = false;

  constexpr bool operator==(const Unrolled& other) const {
    return activation == other.activation && store == other.store && gated == other.gated &&
           saves_preactivation == other.saves_preactivation;
  }
};

inline constexpr Unrolled kUnrolled[] = {
    {Activation::kPRelu, Store::kBulk},       {Activation::kPRelu, Store::kCopied},
    {Activation::kPRelu, Store::kTransposed}, {Activation::kPRelu, Store::kBulk, true},
    {Activation::kRelu, Store::kBulk},        {Activation::kSigmoid, Store::kBulk},
    {Activation::kGelu, Store::kBulk},        {Activation::kSilu, Store::kBulk, false, true}};
constexpr int kUnrolledCount = std::size(kUnrolled), kBulkForm = 0, kCopiedForm = 1;

// Each costs build time, so a kernel has only those that repay it.
constexpr bool has_unrolled(const Unrolled& form, int cols, int teams, int buffers, int out_bytes) {
  if (cols < 64 || (form.store != Store::kTransposed && buffers == 0) || (form.gated && !can_gate(cols))) return false;
  if (form.activation == Activation::kPRelu && !form.saves_preactivation) return true;
  const bool long_formula = out_bytes == 4 && (form.activation == Activation::kGelu || form.gated);
  return teams == 2 && cols >= 128 && (out_bytes == 2 || cols == 128) && !long_formula;
}

constexpr int find_unrolled(const Unrolled& wanted, int cols, int teams, int buffers, int out_bytes) {
  for (int i = 0; i < kUnrolledCount; ++i) {
    if (kUnrolled[i] == wanted && has_unrolled(wanted, cols, teams, buffers, out_bytes)) return i;
  }
  return -1;
}

}  // namespace fusedops::hopper
