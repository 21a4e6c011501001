// The terms follow the kernels' structure. Their constants, and each kernel's Costs, are fitted to an H100 so as to
// rank plans well (docs/cuda.md); the times themselves are only rough. Times are microseconds and rates bytes a
// microsecond.
#include "cost_model.h"

namespace fusedops {
namespace {

constexpr double kMemoryRate = 2.9e6;

// How a plan's tiles fill the card.
struct Occupancy {
  double active;  // multiprocessors
  double rounds;  // tile times that the busiest spends
  double parts;   // of a streamed tile
};

Occupancy occupancy(const Mapping& m, const Card& card) {
  const double multiprocessors = card.multiprocessors * (m.plan.split > 2 ? 10.0 / 11 : 1);  // clusters leave gaps
  const double slots = multiprocessors * residents(m.spec), units = m.tiles * m.parts;
  const double parts =
      m.plan.stream ? std::min<double>(slots / std::max(std::fmod(units, slots), 1.0), kMaxStreamParts) : 1;
  const double turns = m.plan.stream ? std::floor(units / slots) + 1 / parts : std::ceil(units / slots);
  const double blocks = std::min(units * parts, slots);
  double rounds = turns;
  if (residents(m.spec) > 1) {
    // Blocks on one multiprocessor share its units, but one that has them to itself is not twice as fast.
    const double load =
        m.plan.stream ? turns * std::ceil(blocks / multiprocessors) : std::ceil(units / multiprocessors);
    rounds = std::max(load, 1.29 * turns);
  }
  return {std::min<double>(blocks, card.multiprocessors), rounds, parts};
}

// An operand as the kernel reads it.
struct Side {
  bool col_dense, unaligned;
  bool off_lines;    // its rows do not start on cache lines
  double row_bytes;  // along the dense axis
  double transposed_bytes;
};

Side side(const Mapping& m, bool is_right) {
  const Layout now = is_right ? m.right : m.left, read = readable_layout(m.spec, m.signature.tf32, is_right, now);
  const int64_t bytes = (is_col_dense(read) ? (is_right ? m.cols : m.rows) : m.signature.k) * m.signature.input_bytes();
  const bool presplit = is_right && m.spec.family == Family::kHopperSplit;
  return {is_col_dense(read), !is_aligned(read), !presplit && (read == now ? bytes : repacked_pitch(bytes)) % 128 != 0,
          double(bytes), is_col_dense(read) != is_col_dense(now) ? m.repacked_bytes(is_right) : 0};
}

double row_fill(const Mapping& m) { return std::min(m.rows / m.spec.rows, 1.0); }
double col_fill(const Mapping& m) { return std::min(m.cols / m.spec.cols, 1.0); }

// One block of K of one tile: its arithmetic, or its way from L2.
double block_time(const Mapping& m, const Card& card, const Side& left, const Side& right, double active) {
  const KernelSpec& spec = m.spec;
  const bool tf32 = m.signature.tf32;
  double math = spec.costs.block * (1 + 0.268 * active / card.multiprocessors);  // a busy card lowers its clock
  if (is_hopper(spec)) {
    math *= (tf32 && left.col_dense ? 1.22 : 1) * (1 + 0.0202 * (left.col_dense + right.col_dense));
    if (m.plan.multicast > 1) math *= 0.983;
  } else if (spec.stages > 0) {
    math *= (1 + 0.239 * (left.unaligned + right.unaligned)) * (tf32 ? 0.531 : 1);
  } else {
    math *= 1 + 0.266 * ((left.unaligned || left.col_dense) + (right.unaligned || right.col_dense));
    if (spec.family == Family::kPortableFloat && card.capability != 90) math *= 2;  // float64 at half Hopper's rate
  }
  const double depth = std::min<double>(m.signature.k * m.signature.input_bytes(), spec.depth);
  const double right_bytes = spec.cols * (spec.family == Family::kHopperSplit ? spec.depth : depth * col_fill(m));
  const double traffic = spec.rows * depth * row_fill(m) * (1 + 1.24 * left.off_lines) +
                         right_bytes / m.plan.multicast * (1 + 1.24 * right.off_lines);
  const double feed = traffic * std::max(1 / 5.13e5, active / 2.29e7);
  return std::cbrt(math * math * math + feed * feed * feed);
}

// One thread block's epilogue for one tile.
double finish_time(const Mapping& m) {
  const bool sliced = m.plan.slices > 1, general = m.plan.split > 1 || (m.plan.swap && !sliced);
  double time = m.spec.costs.finish / m.plan.split * (sliced || m.signature.output_bytes() == 4 ? 0.825 : 1);
  if (general || !is_hopper(m.spec)) time *= (col_fill(m) + 0.531) / (1 + 0.531);  // these skip what is not there
  if (!is_hopper(m.spec) || sliced) return time;
  if (is_col_dense(m.out)) return time * 7.76;
  return time * (general ? 4.3 : 1) * (m.out == Layout::kRow ? 1 : 2.35);
}

// Many thread blocks that load the same few cache lines queue for them.
double crowding_time(const Mapping& m, const Side& operand, double loads) {
  return 0.00144 * loads * std::max(1.0, 128 / std::max(operand.row_bytes, 16.0)) / std::max(1.0, m.blocks / 4);
}

double join_time(const Mapping& m, double stream_parts) {
  const double tile_bytes = 4.0 * m.spec.rows * m.spec.cols;
  if (m.plan.split > 1) return 0.243 + 0.133 * m.plan.split + tile_bytes * row_fill(m) * col_fill(m) / 3.88e4;
  if (m.plan.stream) return 1.98 + std::ceil(stream_parts) * (0.0858 + tile_bytes / 7.83e4);
  return m.plan.slices > 1 ? 2.18 + 0.0244 * m.plan.slices + m.slice_bytes() / 1e6 : 0;
}

double preparing_time(const Mapping& m, double transposed_bytes) {
  const double repacked = m.repacked_bytes(false) + m.repacked_bytes(true), presplit = m.presplit_bytes();
  return (repacked > 0 ? 1.71 + repacked / 1.68e6 + transposed_bytes / 6.05e6 : 0) +
         (presplit > 0 ? 1.55 + presplit / 1.68e6 : 0);
}

}  // namespace

double modelled_time(const Mapping& m, const Card& card) {
  const auto [active, rounds, stream_parts] = occupancy(m, card);
  const Side left = side(m, false), right = side(m, true);
  const double products = std::ceil(m.blocks / m.parts) * block_time(m, card, left, right, active);
  const double finish = finish_time(m);
  // All but the last epilogue overlap the traffic with memory.
  const double busy = m.spec.pingpong ? rounds * std::max(products + 2.2 * finish, products / 2 + finish)
                                      : rounds * products + (std::ceil(rounds - 1e-9) - 1) * finish;
  const double memory = (m.left_bytes + m.right_bytes + 0.868 * m.out_bytes) / kMemoryRate;
  double time = m.spec.costs.start + std::max(busy, memory) + 0.71 * std::min(busy, memory);
  time += finish * (m.spec.pingpong ? 2 : 1) + join_time(m, stream_parts) + (m.plan.multicast > 1 ? 0.139 : 0);
  if (is_hopper(m.spec)) time += crowding_time(m, left, m.col_tiles);
  if (m.spec.family == Family::kHopper) time += crowding_time(m, right, m.row_tiles / m.plan.multicast);
  return time + preparing_time(m, left.transposed_bytes + right.transposed_bytes);
}

}  // namespace fusedops
