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
  const double decoding = spec.rows / (s.kind == Kind::kInt4 ? 6.98e4 : 4.85e4) * (is_lone ? 1.2 : 1);
  const double computing = is_fp8 ? area / 5.21e6 : area / 4.76e6 + decoding;
  const double left = std::min<double>(spec.rows, m.rows) * (plan.swap ? weight_bytes : a_bytes);
  const double right = std::min<double>(spec.cols, m.cols) * (plan.swap ? a_bytes : weight_bytes);
  const double loading = (left + right / plan.multicast) / 6.2e4;

  const double finishing = 0.706 + area / (plan.swap ? 1.06e4 : 2.19e4) / plan.split;
  const double busy =
      turns * depth * std::max(computing, loading) + std::ceil(whole_turns / residents(spec)) * finishing;
  // A lone team's int8 stages hold too few bytes to keep memory busy.
  const double bandwidth = is_lone && s.kind == Kind::kInt8 ? 2.45e6 : 2.77e6;
  const double memory = (s.k * (s.n * weight_bytes + s.m * a_bytes) + m.out_bytes) / bandwidth;
  double time = 1.18 + std::pow(std::pow(busy, 8) + std::pow(memory, 8), 0.125);
  if (!is_lone) time += 0.478;  // no room is left for the next kernel to start early
  if (is_fp8) time += 1.96 + 3.0 * s.m * s.k / 2.7e6;
  if (plan.split > 1) time += 0.278 + 0.203 * plan.split + area / 1.11e4;
  if (plan.stream) time += 1.78 + area / 4.15e3;
  // Sharing loads spares L2 and power, which only a long run gains from.
  return plan.multicast > 1 ? 0.995 * time + 0.768 : time;
}

}  // namespace fusedops
