// The terms follow the kernels' structure. Their constants, and each kernel's Costs, are fitted to an H100 so as to
// rank plans well (docs/cuda.md); the times themselves are only rough. Times are microseconds and rates bytes a
// microsecond.
#include "cost_model.h"

namespace fusedops {
namespace {

constexpr double kMemoryRate = 2.9e6;
constexpr double kCacheBytes = 2.5e7;  // that every multiprocessor can reach in L2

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
    rounds = std::max(load, 1.3 * turns);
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
  const Layout now = is_right ? m.right : m.left, read = m.layout_as_read(is_right);
  const int64_t bytes = (is_col_dense(read) ? (is_right ? m.cols : m.rows) : m.signature.k) * m.signature.input_bytes();
  const bool presplit = is_right && m.spec.family == Family::kHopperSplit;
  return {is_col_dense(read), !is_aligned(read), !presplit && (read == now ? bytes : repacked_pitch(bytes)) % 128 != 0,
          double(bytes), is_col_dense(read) != is_col_dense(now) ? m.repacked_bytes(is_right) : 0};
}

double row_fill(const Mapping& m) { return std::min(m.rows / m.spec.rows, 1.0); }
double col_fill(const Mapping& m) { return std::min(m.cols * (m.signature.gated() ? 2 : 1) / m.spec.cols, 1.0); }

// One block of K of one tile: its arithmetic, or its way from L2.
double block_time(const Mapping& m, const Card& card, const Side& left, const Side& right, double active) {
  const KernelSpec& spec = m.spec;
  const bool tf32 = m.signature.tf32;
  double math = spec.costs.block * (1 + 0.283 * active / card.multiprocessors);  // a busy card lowers its clock
  if (is_hopper(spec)) {
    math *= (tf32 && left.col_dense ? 1.11 : 1) * (1 + 0.014 * (left.col_dense + right.col_dense));
    // Multicast ties two blocks' pipelines together, which pays only if the right operand is large.
    if (m.plan.multicast > 1) math *= m.right_bytes / m.signature.batch < 2e6 ? 1.12 : 0.986;
  } else if (spec.stages > 0) {
    math *= (1 + 0.464 * (left.unaligned + right.unaligned)) * (tf32 ? 0.602 : 1);
  } else {
    math *= 1 + 0.264 * ((left.unaligned || left.col_dense) + (right.unaligned || right.col_dense));
    if (spec.family == Family::kPortableFloat && card.capability != 90) math *= 2;  // float64 at half Hopper's rate
  }
  const double depth = std::min<double>(m.signature.k * m.signature.input_bytes(), spec.depth);
  const double right_bytes = spec.cols * (spec.family == Family::kHopperSplit ? spec.depth : depth * col_fill(m));
  const double traffic = spec.rows * depth * row_fill(m) * (1 + 0.949 * left.off_lines) +
                         right_bytes / m.plan.multicast * (1 + 0.949 * right.off_lines);
  const double feed = traffic * std::max(1 / 3.61e5, active / 1.72e7);
  return std::cbrt(math * math * math + feed * feed * feed);
}

// How much longer than the kernel's quickest epilogue this one takes.
double epilogue_factor(const Mapping& m) {
  const bool sliced = m.plan.slices > 1, heavy = !sliced && m.signature.heavy_epilogue;
  const bool transposed = !sliced && is_col_dense(m.out), copied = !sliced && !transposed && m.out != Layout::kRow;
  // See hopper/unrolled.h.
  const bool general = m.plan.split > 1 || m.spec.cols < 64 || (m.plan.swap && !sliced && !transposed) ||
                       (heavy && (transposed || copied || m.spec.teams != 2 || m.spec.cols < 128));
  double factor = (sliced || m.signature.output_bytes() == 4 ? 0.485 : 1) / m.plan.split;
  if (general || !is_hopper(m.spec)) factor *= (col_fill(m) + 1.74) / (1 + 1.74);  // these skip what is not there
  if (!is_hopper(m.spec)) return factor;
  if (general) return factor * 5.54 * (transposed || copied ? 1.42 : 1);
  return factor * (transposed ? 4.33 : copied ? 2.12 : heavy ? 2.03 : 1);
}

// Many thread blocks that load the same few cache lines queue for them.
double crowding_time(const Mapping& m, const Side& operand, double loads) {
  return 0.0021 * loads * std::max(1.0, 128 / std::max(operand.row_bytes, 16.0)) / std::max(1.0, m.blocks / 4);
}

// Streamed tiles that share an operand reach its parts at different times, so what L2 cannot hold is read again.
double reread_bytes(const Mapping& m, const Card& card) {
  const double streamed = m.plan.stream * std::fmod(m.tiles, card.multiprocessors * residents(m.spec)) / m.tiles;
  return 0.384 * streamed *
         (std::max(m.left_bytes - kCacheBytes, 0.0) * (m.col_tiles - 1) +
          std::max(m.right_bytes - kCacheBytes, 0.0) * (m.row_tiles / m.plan.multicast - 1));
}

double join_time(const Mapping& m, double stream_parts) {
  const double tile_bytes = 4.0 * m.spec.rows * m.spec.cols;
  if (m.plan.split > 1) return 0.187 + 0.218 * m.plan.split + tile_bytes * row_fill(m) * col_fill(m) / 5.63e4;
  if (m.plan.stream) return 2.01 + std::ceil(stream_parts) * (0.131 + tile_bytes / 9.24e4);
  return m.plan.slices > 1 ? 2.34 + 0.0132 * m.plan.slices + m.slice_bytes() / 1.24e6 : 0;
}

double preparing_time(const Mapping& m, double transposed_bytes) {
  const double repacked = m.repacked_bytes(false) + m.repacked_bytes(true), presplit = m.presplit_bytes();
  return (repacked > 0 ? 1.95 + repacked / 1.42e6 + transposed_bytes / 4.2e6 : 0) +
         (presplit > 0 ? 1.31 + presplit / 1.19e6 : 0);
}

}  // namespace

double modelled_time(const Mapping& m, const Card& card) {
  const auto [active, rounds, stream_parts] = occupancy(m, card);
  const Side left = side(m, false), right = side(m, true);
  const double products = std::ceil(m.blocks / m.parts) * block_time(m, card, left, right, active);
  const double factor = epilogue_factor(m), last_finish = factor * m.spec.costs.last_finish,
               finish = factor * m.spec.costs.finish;
  const double busy = m.spec.pingpong ? rounds * std::max(products + finish, (products + last_finish) / 2)
                                      : rounds * products + (std::ceil(rounds - 1e-9) - 1) * finish;
  // Streamed tiles drift apart along K, so neighbours no longer read the same pages of memory together.
  const double scatter = 1 + 0.112 * (m.plan.stream && (left.col_dense || right.col_dense));
  const double memory =
      (m.left_bytes + m.right_bytes + reread_bytes(m, card) + 0.542 * m.out_bytes) / kMemoryRate * scatter;
  const double unhidden = m.spec.pingpong ? 0.629 : residents(m.spec) > 1 ? 0.516 : 0.429;  // share of the lesser
  double time = m.spec.costs.start + std::max(busy, memory) + unhidden * std::min(busy, memory);
  time += last_finish + join_time(m, stream_parts) + (m.plan.multicast > 1 ? 0.168 : 0);
  if (is_hopper(m.spec)) time += crowding_time(m, left, m.col_tiles);
  if (m.spec.family == Family::kHopper) {
    const double column_blocks = card.multiprocessors * residents(m.spec) / m.col_tiles;
    const double loads = m.right_stays() ? std::min(m.row_tiles, column_blocks) : m.row_tiles;
    time += crowding_time(m, right, loads / m.plan.multicast);
  }
  return time + preparing_time(m, left.transposed_bytes + right.transposed_bytes);
}

}  // namespace fusedops
