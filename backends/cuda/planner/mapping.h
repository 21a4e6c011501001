// What a plan makes of a problem: orientation, copies, tiles and scratch. Planning and launching both read it here.
#pragma once

#include <algorithm>
#include <cmath>

#include "../../common/library_plan.h"
#include "../quantized/stages.h"
#include "signature.h"

namespace fusedops {

// A cluster lies within one group of multiprocessors. Most groups have 16 or 18, but one may have as few as 8.
constexpr int clusters_at_once(int size, const Card& card) {
  return size <= 2 ? card.multiprocessors / size : (card.multiprocessors - 8) / 17 * (16 / size) + 8 / size;
}

// Counts are doubles because they are multiplied freely; they are exact wherever a plan is feasible.
struct Mapping {
  const Signature& signature;
  const Plan& plan;
  const KernelSpec& spec = kKernels[plan.kernel];

  // A gated product has both matrices in each tile's columns, or, if it is swapped, a launch for each.
  int sides = signature.gated() && !plan.swap ? 2 : 1, launches = signature.gated() && plan.swap ? 2 : 1;
  double stacked = plan.stack ? signature.batch : 1;
  double rows = stacked * (plan.swap ? signature.n : signature.m), cols = plan.swap ? signature.m : signature.n;
  Layout a = plan.swap ? transposed(signature.b) : signature.a;
  Layout b = plan.swap ? signature.a : transposed(signature.b);
  Layout out = is_joined() ? Layout::kRow : plan.swap ? transposed(signature.out) : signature.out;
  double batch = signature.grouped() ? 1 : signature.batch / stacked;
  double tokens_count = signature.grouped() ? 1 : signature.count_of_a();
  double a_count = (plan.swap ? signature.count_of_b() : tokens_count) / stacked;
  double b_count = (plan.swap ? tokens_count : signature.count_of_b()) * sides;

  double a_bytes = a_count * rows * signature.k * signature.input_bytes();
  double b_bytes = b_count * cols * signature.k * signature.input_bytes();
  double out_bytes = batch * rows * cols * signature.output_bytes();

  // The chance that the groups differ in size.
  double unevenness() const { return signature.m % signature.batch ? 1 : 0.5; }

  // Groups are taken to be of equal size, give or take. A kernel that finds them itself cuts the rows as for equal
  // groups, and where they are not, each group's end adds a tile.
  double group_tiles(int unit) const {
    const double m = signature.m, groups = signature.batch;
    const double pieces = groups * (std::ceil(m / groups / unit) + unevenness());
    return std::min(m, finds_groups(spec) ? pieces : std::max(std::ceil(m / unit + groups / 2), groups));
  }
  double row_tiles = signature.grouped() && !plan.swap
                         ? group_tiles(spec.rows)
                         : std::ceil(rows / (spec.rows * plan.multicast)) * plan.multicast;
  double col_tiles = signature.grouped() && plan.swap ? group_tiles(spec.cols) : std::ceil(cols / (spec.cols / sides));
  double tiles = batch * row_tiles * col_tiles;
  int block_bytes = signature.kind == Kind::kInt8 ? 2 * integer_block_k(spec.k_bytes / 2, 8) : spec.k_bytes;
  double blocks = std::ceil(double(signature.k) * signature.input_bytes() / block_bytes);  // of K
  int parts = plan.split * plan.slices;

  // Whether each thread block can keep to one column of tiles, and so keep its B operand in shared memory.
  bool b_stays() const {
    return col_tiles <= 8 && b_may_stay(spec, plan, blocks, b_count == sides && !signature.has_offsets());
  }

  // Whether a second kernel runs the epilogue.
  bool is_joined() const { return plan.slices > 1 || plan.stack || launches > 1; }

  bool in_words(bool is_b) const { return is_b != plan.swap ? signature.b_in_words : signature.a_in_words; }

  // The layout in which the kernel reads an operand.
  Layout layout_as_read(bool is_b) const {
    const Layout now = is_b ? b : a;
    if (plan.stack && !is_b) return Layout::kRow;
    if (reads_unaligned(spec) || (is_b && is_split(spec))) return now;
    if (!uses_tma(spec)) return is_col_dense(now) ? Layout::kCol : Layout::kRow;
    // The copiers are slower than the TMA unit, so an operand that is read many times is worth a pass.
    if (!is_b && has_copiers(spec) && in_words(is_b) && col_tiles <= 2 && !signature.grouped()) return now;
    // wgmma transposes 16-bit operands in whole slabs; TF32 ones only by way of registers, which suits no ping-pong.
    const bool may_be_col = is_b ? !signature.tf32 && spec.cols >= 64 : !(signature.tf32 && spec.pingpong);
    return is_col_dense(now) && may_be_col ? Layout::kCol : Layout::kRow;
  }

  bool repacks(bool is_b) const { return layout_as_read(is_b) != (is_b ? b : a) || (plan.stack && !is_b); }

  double repacked_bytes(bool is_b) const {
    if (!repacks(is_b)) return 0;
    double outer = is_b ? cols : rows, inner = signature.k;
    if (layout_as_read(is_b) == Layout::kCol) std::swap(outer, inner);
    return (is_b ? b_count : launches * a_count) * outer * repacked_pitch(inner * signature.input_bytes());
  }
  double presplit_bytes() const {
    return is_split(spec) ? launches * b_count / sides * col_tiles * blocks * spec.cols * 260 : 0;
  }
  double narrowed_bytes() const {
    const auto of = [&](bool is_b) {
      const double extent = is_b ? cols : rows;
      const double copy = is_col_dense(layout_as_read(is_b)) ? signature.k * repacked_pitch(2 * extent)
                                                             : extent * repacked_pitch(2 * signature.k);
      return (is_b ? b_count : a_count) * (copy + 16 * std::ceil(extent / 256) * 256);
    };
    return is_narrowed(spec) ? of(false) + of(true) : 0;
  }
  double slice_bytes() const {
    return is_joined() ? launches * plan.slices * batch * rows * std::ceil(cols / 4) * 16 : 0;
  }
  double stream_bytes(const Card& card) const {
    return launches * plan.stream * card.multiprocessors * blocks_per_sm(spec) * (spec.rows * spec.cols * 4.0 + 128);
  }
  double scratch_bytes(const Card& card) const {
    return repacked_bytes(false) + repacked_bytes(true) + presplit_bytes() + narrowed_bytes() + slice_bytes() +
           stream_bytes(card);
  }
};

// The same for the library plan.
struct LibraryMapping {
  const Signature& signature;

  double products = signature.gated() ? 2 : 1;
  double outputs = 1.0 * signature.batch * signature.m * signature.n;
  double a_bytes = 1.0 * signature.count_of_a() * signature.m * signature.k * signature.input_bytes();
  double b_bytes = products * signature.count_of_b() * signature.n * signature.k * signature.input_bytes();
  double out_bytes = outputs * signature.output_bytes();
  bool has_pass = signature.epilogue.follows_library;

  double repacked_bytes() const {
    const int64_t row_bytes = signature.k * signature.input_bytes();
    const double strided = (signature.a == Layout::kStrided) * a_bytes + (signature.b == Layout::kStrided) * b_bytes;
    return strided / row_bytes * repacked_pitch(row_bytes);
  }

  double scratch_bytes() const {
    const bool in_place = !signature.gated() && (!has_pass || signature.output == DType::kFloat32);
    const double rows = library_rows_at_once(signature.m, outputs, signature.gated(), signature.output);
    return repacked_bytes() + (in_place ? 0 : products * signature.batch * rows * signature.n * 4);
  }
};

}  // namespace fusedops
