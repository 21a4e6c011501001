// The terms follow the kernels' structure. Their constants, and each kernel's Costs, are fitted to an H100 so as to
// rank plans well (docs/cuda.md); the times themselves are only rough. Times are microseconds and rates bytes a
// microsecond.
#include "cost_model.h"

#include "../hopper/unrolled.h"

namespace fusedops {
namespace {

constexpr double kMemoryRate = 2.9e6;
constexpr double kCacheBytes = 2.5e7;  // that every multiprocessor can reach in L2

// How a plan's tiles fill the card.
struct Occupancy {
  double active;  // multiprocessors
  double rounds;  // tile times that the busiest spends
  double parts;   // of a streamed tile
  double blocks;  // that run at once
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
    rounds = std::max(load, 1.45 * turns);
  }
  // A last wave that is part empty runs faster, on the power and the bandwidth that the others leave.
  if (!m.plan.stream && units > slots) rounds -= 0.165 * (turns - units / slots);
  return {std::min<double>(blocks, card.multiprocessors), rounds, parts, blocks};
}

// An operand as the kernel reads it.
struct Side {
  bool col_dense, unaligned;
  bool off_lines;    // its rows do not start on cache lines
  double row_bytes;  // along the dense axis
  double transposed_bytes;
  double packing;  // the share of its bytes that quantising leaves
};

Side side(const Mapping& m, bool is_right) {
  const Layout now = is_right ? m.right : m.left, read = m.layout_as_read(is_right);
  const int64_t bytes = (is_col_dense(read) ? (is_right ? m.cols : m.rows) : m.signature.k) * m.signature.input_bytes();
  const Kind kind = m.signature.kind;
  const double packing = kind == Kind::kFp8 || (kind == Kind::kInt8 && !is_right) ? 0.51
                         : kind == Kind::kInt4 && !is_right                       ? 0.27
                                                                                  : 1;
  const bool in_own_order = packing < 1 || (is_right && m.spec.family == Family::kHopperSplit);
  return {is_col_dense(read),
          !is_aligned(read),
          !in_own_order && (read == now ? bytes : repacked_pitch(bytes)) % 128 != 0,
          double(bytes),
          is_col_dense(read) != is_col_dense(now) ? m.repacked_bytes(is_right) : 0,
          packing};
}

double row_fill(const Mapping& m) { return std::min(m.rows / m.spec.rows, 1.0); }
double col_fill(const Mapping& m) { return std::min(m.cols * (m.signature.gated() ? 2 : 1) / m.spec.cols, 1.0); }

// What a block of K costs on its way from L2, in bytes of a plain load.
double block_traffic(const Mapping& m, const Side& operand, double extent) {
  if (!is_hopper(m.spec)) {
    const double depth = std::min<double>(m.signature.k * m.signature.input_bytes(), m.block_bytes);
    return extent * depth * 1.77 * (1 + 0.528 * operand.off_lines);
  }
  // The TMA unit's time goes by rows, and those that it must fill in take longer.
  const double rows = operand.col_dense ? std::ceil(extent * m.signature.input_bytes() / 128) * m.block_bytes /
                                              m.signature.input_bytes()
                                        : extent * m.block_bytes / 128;
  const double short_rows = 1 / std::ceil(operand.row_bytes / 128) * (std::fmod(operand.row_bytes, 128) > 0);
  return rows * 128 * operand.packing * (1 + 0.801 * operand.off_lines + 1.21 * short_rows);
}

// One block of K of one tile: its arithmetic, or its way from L2.
double block_time(const Mapping& m, const Card& card, const Side& left, const Side& right, double active) {
  const KernelSpec& spec = m.spec;
  const bool tf32 = m.signature.tf32;
  double math = spec.costs.block * (1 + 0.214 * active / card.multiprocessors);  // a busy card lowers its clock
  if (is_hopper(spec)) {
    math *= (tf32 && left.col_dense ? 1.11 : 1) * (1 + 0.0148 * (left.col_dense + right.col_dense));
    // Multicast ties two blocks' pipelines together, which pays only if the right operand is large.
    if (m.plan.multicast > 1) math *= m.right_bytes / m.signature.batch < 2e6 ? 1.11 : 0.991;
    if (m.plan.stream)
      math *= 1 + 0.0307 * std::min(1.0, card.multiprocessors / m.tiles);  // its tiles share less in L2
    if (m.signature.kind == Kind::kInt8) math *= 1.21 * m.block_bytes / spec.depth;
    if (left.unaligned) math += spec.family == Family::kHopperSplit ? 1.8 : 0.561;  // the copiers
  } else if (spec.stages > 0) {
    math *= (1 + 0.313 * (left.unaligned + right.unaligned)) * (tf32 ? 0.623 : 1);
  } else {
    math *= 1 + 0.186 * ((left.unaligned || left.col_dense) + (right.unaligned || right.col_dense));
    if (spec.family == Family::kPortableFloat && card.capability != 90) math *= 2;  // float64 at half Hopper's rate
  }
  const bool splits = spec.family == Family::kHopperSplit;
  const double right_traffic = splits ? spec.cols * spec.depth : block_traffic(m, right, spec.cols * col_fill(m));
  const double reloads = m.right_stays() ? std::min(1.0, 1.77 * active / m.tiles) : 1;
  const double traffic = block_traffic(m, left, spec.rows * (splits ? 1 : row_fill(m))) +
                         right_traffic * reloads * (m.plan.multicast > 1 ? 0.463 : 1);
  const double feed = traffic * (1 / 9.86e5 + active / 1.67e7);
  return std::cbrt(math * math * math + feed * feed * feed);
}

// How much longer than the kernel's quickest epilogue this one takes.
double epilogue_factor(const Mapping& m) {
  Signature s = m.signature;
  Layout out = m.out;
  if (m.plan.slices > 1) s.epilogue = {}, s.epilogue.has_terms = false, s.output = DType::kFloat32, out = Layout::kRow;
  const hopper::Unrolled form{s.epilogue.activation, hopper::store_for(out),
                              lie_along_rows(s.epilogue.has_terms, m.plan.swap, out), s.epilogue.saves_preactivation,
                              s.gated()};
  const bool is_linear = form.activation == Activation::kPRelu || form.activation == Activation::kRelu;
  const double factor = (s.output_bytes() == 4 ? 0.827 : 1) * (is_linear ? 1 : 1.13) *
                        (form.saves_preactivation ? 1.24 : 1) *
                        (col_fill(m) / (m.plan.split > 1 ? std::min(m.plan.split, (m.spec.cols + 63) / 64) : 1) + 0.69);
  if (!is_hopper(m.spec)) return factor;
  const bool bulk = form.store == hopper::Store::kBulk, transposed = form.store == hopper::Store::kTransposed;
  if (s.epilogue.adds_c || find_unrolled(form, m.spec, out, m.rows, s.output_bytes()) < 0) {
    return factor * (bulk ? 3.28 : transposed ? 4.29 : 3.07);
  }
  // The general epilogue finishes the edges of a copied tile.
  return factor * (bulk ? 1 : transposed ? 1.74 : 1.72 + 1.85 / m.col_tiles);
}

// Many thread blocks that load the same few cache lines queue for them.
double crowding_time(const Mapping& m, const Side& operand, double loads) {
  return 0.000732 * loads * std::max(1.0, 128 / std::max(operand.row_bytes, 16.0)) / std::max(1.0, m.blocks / 4);
}

// Streamed tiles that share an operand reach its parts at different times, so what L2 cannot hold is read again.
double reread_bytes(const Mapping& m, const Card& card, double left_bytes, double right_bytes) {
  const double streamed = m.plan.stream * std::fmod(m.tiles, card.multiprocessors * residents(m.spec)) / m.tiles;
  return 0.372 * streamed *
         (std::max(left_bytes - kCacheBytes, 0.0) * (m.col_tiles - 1) +
          std::max(right_bytes - kCacheBytes, 0.0) * (m.row_tiles / m.plan.multicast - 1));
}

double memory_time(const Mapping& m, const Card& card, const Side& left, const Side& right) {
  const double left_bytes = m.left_bytes * left.packing, right_bytes = m.right_bytes * right.packing;
  const double written = 0.946 * m.out_bytes * (1 + m.signature.epilogue.saves_preactivation);
  // Streamed tiles drift apart along K, so neighbours no longer read the same pages of memory together.
  const double scatter = 1 + 0.0579 * (m.plan.stream && (left.col_dense || right.col_dense));
  // Tiles that lie side by side in a dense column share the cache lines at their edges, if they meet in time.
  const double shared_lines = 0.0599 * (left.col_dense * left.off_lines * left_bytes * 64 / m.spec.rows +
                                        right.col_dense * right.off_lines * right_bytes * 64 / m.spec.cols);
  return (left_bytes + right_bytes + shared_lines + reread_bytes(m, card, left_bytes, right_bytes) + written) /
         kMemoryRate * scatter;
}

double join_time(const Mapping& m, double stream_parts) {
  const double tile_bytes = 4.0 * m.spec.rows * m.spec.cols;
  if (m.plan.split > 1) {
    return 0.322 + 0.0733 * m.plan.split + tile_bytes * row_fill(m) * col_fill(m) * (1 - 1.0 / m.plan.split) / 3.08e4;
  }
  if (m.plan.stream) return 1.79 + std::ceil(stream_parts) * (0.114 + tile_bytes / 8.63e4);
  return m.plan.slices > 1 ? 2.09 + 0.0177 * m.plan.slices + m.slice_bytes() / 1.29e6 : 0;
}

double preparing_time(const Mapping& m, double transposed_bytes) {
  const double repacked = m.repacked_bytes(false) + m.repacked_bytes(true), presplit = m.presplit_bytes();
  const double quantized = m.signature.kind == Kind::kFp8 ? 2 + m.signature.m * m.signature.k / 9e5 : 0;
  const double repacking = repacked > 0 ? 1.34 + repacked / 1.92e6 + transposed_bytes / 3.57e6 : 0;
  if (presplit == 0) return repacking + quantized;
  return repacking * 1.0 + 0.748 + 0.00865 * m.spec.cols + presplit / 1.45e6;  // the two run side by side
}

}  // namespace

double modelled_time(const Mapping& m, const Card& card) {
  const auto [active, rounds, stream_parts, blocks] = occupancy(m, card);
  const Side left = side(m, false), right = side(m, true);
  const double products = std::ceil(m.blocks / m.parts) * block_time(m, card, left, right, active);
  const double factor = epilogue_factor(m), last_finish = factor * m.spec.costs.last_finish,
               finish = factor * m.spec.costs.finish;
  const double busy = m.spec.pingpong ? rounds * std::max(products + finish, (products + last_finish) / 2)
                                      : rounds * products + (std::ceil(rounds - 1e-9) - 1) * finish;
  const double memory = memory_time(m, card, left, right);
  // Of the lesser, this share does not hide behind the greater.
  const double unhidden = m.spec.pingpong ? 0.237 : residents(m.spec) > 1 ? 0.236 : 0.286;
  double time = m.spec.costs.start + std::max(busy, memory) + unhidden * std::min(busy, memory);
  time += last_finish + join_time(m, stream_parts) + (m.plan.multicast > 1 ? 0.164 : 0);
  // Each thread block walks through the offsets of the groups.
  if (m.signature.grouped())
    time += m.signature.batch * (is_hopper(m.spec) ? 0.0921 : 0.067 * std::ceil(m.tiles / blocks));
  // Room for the next kernel lets it start early.
  if (residents(m.spec) > 1 && blocks > card.multiprocessors) time += is_hopper(m.spec) ? 0.208 : 0.278;
  if (is_hopper(m.spec)) time += crowding_time(m, left, m.col_tiles);
  if (m.spec.family == Family::kHopper) {
    const double loads = m.right_stays() ? std::min(m.row_tiles, blocks / m.col_tiles) : m.row_tiles;
    time += crowding_time(m, right, loads / m.plan.multicast);
  }
  return time + preparing_time(m, left.transposed_bytes + right.transposed_bytes);
}

}  // namespace fusedops
