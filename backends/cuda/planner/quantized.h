// What the planner knows of the kernels for packed weights.
#pragma once

#include "mapping.h"

namespace fusedops {

// Each of these kernels has the weight on one side only.
inline bool swaps_quantized(const KernelSpec& spec) {
  return spec.family == Family::kHopperInteger || is_swapped_fp8(spec.cols);
}

// The modelled device time of a call with a cold cache, in microseconds.
inline double quantized_time(const Mapping& m, const Card& card) {
  const Signature& s = m.signature;
  const KernelSpec& spec = m.spec;
  const bool is_fp8 = s.kind == Kind::kFp8;
  const double weight_bytes = s.kind == Kind::kInt4 ? 0.53 : 1.02, a_bytes = is_fp8 ? 1 : 2;
  // Larger clusters leave multiprocessors unused, since each must fit in one group of them.
  const double multiprocessors = card.multiprocessors * (m.plan.split > 2 ? 0.88 : 1.0);
  const double units = m.tiles * m.parts, depth = std::ceil(m.blocks / m.parts) * s.k / m.blocks;
  const double per_multiprocessor = std::ceil(units / multiprocessors),
               waves = std::ceil(per_multiprocessor / residents(spec));

  // Microseconds for each unit of a tile's depth.
  const double math = spec.rows * spec.cols / (is_fp8 ? 4.9e6 : 2.9e6);
  const double decoding = is_fp8 ? 0 : spec.rows / 4.2e4 * (spec.teams == 1 && per_multiprocessor == 1 ? 1.3 : 1);
  const double left = std::min<double>(spec.rows, m.rows),
               right = std::min<double>(spec.cols, m.cols) / m.plan.multicast;
  const double loading =
      (m.plan.swap ? left * weight_bytes + right * a_bytes : left * a_bytes + right * weight_bytes) / 6e4;
  const double finish = 0.5 + spec.rows * spec.cols / (m.plan.swap ? 1e4 : 2e4);
  const double busy = per_multiprocessor * depth * std::max({math, decoding, loading}) + waves * finish;

  const double memory = (double(s.k) * (s.n * weight_bytes + s.m * a_bytes) + m.out_bytes) / 2.9e6;
  const double quantizing = is_fp8 ? 2 + 3.0 * s.m * s.k / 2.7e6 : 0;
  const double joining = m.plan.split > 1 ? 0.5 + 0.1 * m.plan.split + spec.rows * spec.cols / 6e3 : 0;
  return 2 + std::pow(std::pow(busy, 4) + std::pow(memory, 4), 0.25) + quantizing + joining +
         0.1 * (m.plan.multicast - 1) + m.plan.stream;
}

}  // namespace fusedops
