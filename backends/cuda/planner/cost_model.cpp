#include "cost_model.h"

namespace fusedops {

double modelled_time(const Mapping& m, const Card& card) {
  const KernelSpec& spec = m.spec;
  const Plan& plan = m.plan;
  const int cluster = plan.multicast * plan.split;
  const double sms = card.multiprocessors * (cluster > 2 ? 0.91 : 1.0);
  const double units = m.tiles * m.parts, waves = plan.stream ? std::max(units / sms, 0.25) : std::ceil(units / sms), blocks = std::ceil(m.blocks / m.parts);
  const double rates[] = {6.2e6, 1.9e6, 2.5e6, 0.5e6};
  const double flops = 2.0 * spec.rows * spec.cols * spec.depth / m.signature.input_bytes();
  const double math = flops / rates[int(spec.family)] * (m.signature.tf32 ? (is_hopper(spec) ? 2 : 0.5) : 1);
  const double load = (std::min<double>(spec.rows, m.rows) + std::min<double>(spec.cols, m.cols) / plan.multicast) * spec.depth / 5.5e4;
  if (spec.stages == 0) return 1 + std::ceil(units / sms / 1.5) * (1 + blocks * (m.signature.input_bytes() == 4 ? 1.2 : 0.8)) + (plan.slices > 1) * 1.5;
  const double unaligned = !is_hopper(spec) && !(is_aligned(m.left) && is_aligned(m.right)) ? 2 : 1;
  const double main = blocks * std::max({math, load * unaligned, is_hopper(spec) ? 0.06 : 0.25});
  const double finish = spec.rows * spec.cols / 4e4 * (plan.swap || !is_hopper(spec) ? 3 : 1) * (m.out == Layout::kRow ? 1 : 1.5);
  const double busy = spec.pingpong ? waves * std::max(main, finish) + 2 * finish : waves * (main + finish);
  const double memory = (m.left_bytes + m.right_bytes + m.out_bytes) / 2.9e6;
  double time = 2 + std::pow(std::pow(busy, 4) + std::pow(memory, 4), 0.25) + (plan.split > 1) * 0.8 + plan.stream * 3;
  for (double bytes : {m.repacked_bytes(false) + m.repacked_bytes(true), m.presplit_bytes(), m.slice_bytes()}) {
    if (bytes > 0) time += 1.5 + bytes / 1.6e6;
  }
  return time;
}

}  // namespace fusedops
