// What the planner knows of the kernels for packed weights.
#pragma once

#include "mapping.h"

namespace fusedops {

// Each of these kernels has the weight on one side only.
inline bool swaps_quantized(const KernelSpec& spec) {
  return spec.family == Family::kHopperInteger || is_swapped_fp8(spec.cols);
}

// The modelled device time of a call with a cold cache, in microseconds. The constants are fitted to an H100.
inline double quantized_time(const Mapping& m, const Card& card) {
  const Signature& s = m.signature;
  const KernelSpec& spec = m.spec;
  const Plan& plan = m.plan;
  const bool is_fp8 = s.kind == Kind::kFp8;
  const double weight_bytes = s.kind == Kind::kInt4 ? 0.53 : 1.02, a_bytes = is_fp8 ? 1 : 2;
  const double area = spec.rows * spec.cols;

  // Larger clusters leave multiprocessors unused, since each must fit in one group of them.
  const double whole_turns = std::ceil(m.tiles * plan.split / (card.multiprocessors * (plan.split > 2 ? 0.88 : 1.0)));
  const double turns = plan.stream ? std::max(m.tiles / card.multiprocessors, 1.0 / kMaxStreamParts) : whole_turns;
  const double depth = std::ceil(m.blocks / plan.split) * s.k / m.blocks;

  // For each unit of a tile's depth. Decoding does not hide behind the products, least of all in a lone team.
  const bool is_lone = spec.teams == 1 && whole_turns == 1 && !plan.stream;
  const double decoding = spec.rows / (s.kind == Kind::kInt4 ? 1.05e5 : 7.7e4) * (is_lone ? 1.75 : 1);
  const double computing = is_fp8 ? area / 6.1e6 : area / 4.2e6 + decoding;
  const double left = std::min<double>(spec.rows, m.rows) * (plan.swap ? weight_bytes : a_bytes);
  const double right = std::min<double>(spec.cols, m.cols) * (plan.swap ? a_bytes : weight_bytes);
  const double loading = (left + right / plan.multicast) / 6.3e4;

  const double finishing = 0.8 + area / (plan.swap ? 6.2e3 : 1.9e4) / plan.split;
  const double busy =
      turns * depth * std::max(computing, loading) + std::ceil(whole_turns / residents(spec)) * finishing;
  const double memory = (s.k * (s.n * weight_bytes + s.m * a_bytes) + m.out_bytes) / 2.6e6;
  double time = 1.6 + std::pow(std::pow(busy, 4) + std::pow(memory, 4), 0.25);
  if (is_fp8) time += 1.7 + 3.0 * s.m * s.k / 2.7e6;
  if (plan.split > 1) time += 0.23 + 0.13 * plan.split + area / 9e3;
  if (plan.stream) time += 1.4 + area / 4.1e3;
  // Sharing loads spares L2 and power, which only a long run gains from.
  return plan.multicast > 1 ? 0.995 * time + 0.7 : time;
}

}  // namespace fusedops
