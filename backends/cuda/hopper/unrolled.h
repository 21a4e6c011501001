// Branches cost a lone warp more than its arithmetic does, so the usual epilogues have straight-line code of their
// own. All others share a loop. Planning and launching both read here which is which.
#pragma once

#include <iterator>

#include "../job.h"
#include "../kernel_table.h"

namespace fusedops::hopper {

enum class Store {
  kBulk,        // through a staging buffer and the TMA unit
  kCopied,      // through a staging buffer and the warp's own stores, for unaligned rows
  kTransposed,  // straight from the registers, for dense columns
};

constexpr Store store_for(Layout out) {
  return is_col_dense(out) ? Store::kTransposed : out == Layout::kRow ? Store::kBulk : Store::kCopied;
}

struct Unrolled {
  Activation activation;
  Store store;
  bool vectors_along_rows = false, saves_preactivation = false, gated = false;
  bool reads_up = false;  // see Job::up_in_memory

  constexpr bool operator==(const Unrolled& other) const {
    return activation == other.activation && store == other.store && gated == other.gated &&
           reads_up == other.reads_up && saves_preactivation == other.saves_preactivation &&
           vectors_along_rows == other.vectors_along_rows;
  }
};

inline constexpr Unrolled kUnrolled[] = {{Activation::kPRelu, Store::kBulk},
                                         {Activation::kPRelu, Store::kCopied},
                                         {Activation::kPRelu, Store::kTransposed, true},
                                         {Activation::kPRelu, Store::kBulk, true},
                                         {Activation::kPRelu, Store::kCopied, true},
                                         {Activation::kPRelu, Store::kBulk, false, true},
                                         {Activation::kRelu, Store::kBulk},
                                         {Activation::kSigmoid, Store::kBulk},
                                         {Activation::kGelu, Store::kBulk},
                                         {Activation::kGelu, Store::kBulk, false, true},
                                         {Activation::kGeluTanh, Store::kBulk},
                                         {Activation::kGeluTanh, Store::kBulk, false, true},
                                         {Activation::kSilu, Store::kBulk, false, false, true},
                                         {Activation::kSilu, Store::kBulk, false, true, true},
                                         {Activation::kSilu, Store::kTransposed, true, false, false, true}};
constexpr int kUnrolledCount = std::size(kUnrolled);

// What a family's products ask of its epilogues.
struct EpilogueNeeds {
  bool half_results, preactivation;
  bool up_from_memory;  // a gated product is two launches
  bool on_coop;         // it has no ping-pong kernel to take the heavier epilogues
};

constexpr EpilogueNeeds needs_of(Family family) {
  switch (family) {
    case Family::kHopper:
      return {true, true, false, false};
    case Family::kHopperNarrowed:
    case Family::kHopperSplit:
      return {false, true, false, true};
    default:  // packed weights
      return {true, false, true, true};
  }
}

// Each costs build time, so a kernel has only those that repay it.
constexpr bool has_unrolled(const Unrolled& form, const KernelSpec& spec, int out_bytes) {
  const EpilogueNeeds needs = needs_of(spec.family);
  if ((out_bytes == 2 && !needs.half_results) || (form.saves_preactivation && !needs.preactivation)) return false;
  if (needs.up_from_memory ? form.gated : form.reads_up) return false;
  if (form.store == Store::kTransposed) return !form.reads_up || (spec.buffers == 0 && out_bytes == 2);
  if (spec.cols < 64 || spec.buffers == 0 || (form.gated && !can_gate(spec.cols))) return false;
  if (form.store == Store::kCopied && spec.consumers > 2) return false;  // too few registers are left
  if (form.vectors_along_rows) return spec.cols == 128 && (spec.pingpong || needs.on_coop);
  if (form.activation == Activation::kPRelu && !form.saves_preactivation) return true;
  const bool is_long = form.activation == Activation::kGelu || form.activation == Activation::kGeluTanh || form.gated;
  if (is_long && out_bytes == 4 && needs.half_results) return false;
  const bool may_be_coop =
      needs.on_coop || (spec.cols == 256 && (form.activation == Activation::kPRelu || !form.saves_preactivation));
  return spec.consumers == 2 && spec.cols >= 128 && (spec.pingpong || may_be_coop) &&
         (out_bytes == 2 || spec.cols == 128);
}

// The index of the form that serves an output with this layout and this many rows, or -1.
constexpr int find_unrolled(const Unrolled& wanted, const KernelSpec& spec, Layout out, int64_t rows, int out_bytes) {
  // Halves are stored four rows at a time.
  if (wanted.store == Store::kTransposed && out_bytes == 2 && (out != Layout::kCol || rows % 4)) return -1;
  for (int i = 0; i < kUnrolledCount; ++i) {
    if (kUnrolled[i] == wanted && has_unrolled(wanted, spec, out_bytes)) return i;
  }
  return -1;
}

}  // namespace fusedops::hopper
