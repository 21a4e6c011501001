// The terms follow the kernels' structure. Their constants, and each kernel's Costs, are fitted to an H100 so as to
// rank plans well (docs/cuda.md); the times themselves are only rough. Times are microseconds and rates bytes a
// microsecond.
#include "cost_model.h"

#include <cstring>

#include "../hopper/unrolled.h"
#include "cards.h"

namespace fusedops {
namespace {

constexpr double kMemoryRate = 2.9e6;
constexpr double kCacheBytes = 2.5e7;  // that every multiprocessor can reach in L2

struct Costs {
  double start;        // of a launch
  double block;        // of one stage of one tile
  double last_finish;  // of the last tile's epilogue
  double finish;       // that each earlier one adds
};

constexpr std::pair<const char*, Costs> kCosts[] = {
    {"hopper_128x256_coop", {3.58, 0.395, 0.734, 1.09}},
    {"hopper_192x192_coop", {2.66, 0.478, 0.759, 0.922}},
    {"hopper_128x192_pingpong", {2.03, 0.268, 0.746, 0.536}},
    {"hopper_128x128_pingpong", {1.96, 0.187, 0.239, 0.263}},
    {"hopper_128x128_coop", {1.98, 0.205, 0.275, 0.486}},
    {"hopper_128x64_coop", {2.02, 0.127, 0.153, 0.213}},
    {"hopper_64x128_solo", {1.71, 0.191, 0.249, 0.178}},
    {"hopper_64x64_solo", {1.18, 0.0803, 0.189, 0.0694}},
    {"hopper_64x32_solo", {1.26, 0.0296, 0.0628, 0.0427}},
    {"hopper_64x16_solo", {1.08, 0.0677, 0.0652, 0.0258}},
    {"hopper_split_128x128", {2.32, 0.933, 0.33, 0.318}},
    {"hopper_split_64x64", {2.16, 0.304, 0.148, 0.0811}},
    {"hopper_split_64x32", {1.94, 0.189, 0.102, 0.0641}},
    {"hopper_split_64x16", {1.58, 0.203, 0.109, 0.0437}},
    {"portable_half_128x128", {2.62, 0.808, 0.674, 1.71}},
    {"portable_half_64x64", {1.82, 0.506, 0.233, 0.778}},
    {"portable_half_small_32x32", {0.816, 0.644, 0.0938, 0.292}},
    {"portable_half_small_16x16", {0.447, 0.592, 0.0942, 0.216}},
    {"portable_float_128x64", {2.99, 1.26, 0.768, 2.47}},
    {"portable_float_64x64", {2.62, 0.797, 0.448, 0.779}},
    {"portable_float_small_64x64", {0.895, 0.148, 0.74, 0.852}},
    {"portable_float_small_32x32", {1.01, 0.735, 0.335, 0.534}},
    {"portable_float_small_16x16", {0.166, 0.28, 0.0658, 0.357}},
    {"hopper_quantized_integer_128x256", {1.42, 0.344, 1.07, 0.796}},
    {"hopper_quantized_integer_128x128", {1.61, 0.392, 0.265, 0.451}},
    {"hopper_quantized_integer_128x64", {1.93, 0.484, 0.176, 0.279}},
    {"hopper_quantized_integer_128x32", {1.61, 0.337, 0.0972, 0.219}},
    {"hopper_quantized_integer_64x16", {0.844, 0.115, 0.115, 0.112}},
    {"hopper_quantized_fp8_128x256", {2.24, 0.335, 0.522, 1.97}},
    {"hopper_quantized_fp8_128x64", {1.52, 0.099, 0.227, 0.463}},
    {"hopper_quantized_fp8_64x16", {0.513, 0.0418, 0.0775, 0.0698}},
};

// A kernel that has not been timed is costed by its size.
Costs costs_of(const KernelSpec& spec) {
  for (const auto& [name, costs] : kCosts) {
    if (!std::strcmp(name, spec.name)) return costs;
  }
  const double area = spec.rows * spec.cols;
  const double per_byte = spec.family == Family::kHopperSplit ? 2.2e-7 : uses_tma(spec) ? 1e-7 : 4e-7;
  return {1.5, 0.05 + area * spec.k_bytes * per_byte, 0.05 + area * 2e-5, 0.05 + area * 3e-5};
}

// Near the greater of two times, and more so for a greater `sharpness`.
double soft_max(double x, double y, double sharpness) {
  return std::pow(std::pow(x, sharpness) + std::pow(y, sharpness), 1 / sharpness);
}

// How a plan's tiles fill the card.
struct Occupancy {
  double blocks;  // thread blocks that run at once
  double active;  // multiprocessors
  double turns;   // tiles of the busiest thread block
  double load;    // and of the busiest multiprocessor
  double parts;   // of a streamed tile
};

Occupancy occupancy(const Mapping& m, const Card& card) {
  const double multiprocessors = card.multiprocessors * (m.plan.split > 2 ? 10.0 / 11 : 1);  // clusters leave gaps
  const double slots = multiprocessors * blocks_per_sm(m.spec), units = m.tiles * m.parts;
  const double parts =
      m.plan.stream ? std::min<double>(slots / std::max(std::fmod(units, slots), 1.0), kMaxStreamParts) : 1;
  const double blocks = std::min(units * parts, slots);
  // A last wave that is part empty runs faster, on the power and the bandwidth that the others leave.
  const auto waves = [&](double width) {
    return units <= width ? 1 : std::ceil(units / width) - 0.33 * (std::ceil(units / width) - units / width);
  };
  const double turns = m.plan.stream ? std::floor(units / slots) + 1 / parts : waves(slots);
  const double load = m.plan.stream ? turns * std::ceil(blocks / multiprocessors) : waves(multiprocessors);
  return {blocks, std::min<double>(blocks, card.multiprocessors), turns, load, parts};
}

// An operand as the kernel reads it.
struct Side {
  bool col_dense, unaligned;
  bool off_lines;    // its rows do not start on cache lines
  double row_bytes;  // along the dense axis
  double transposed_bytes;
  double packing;  // the share of its bytes that quantising leaves
};

Side side(const Mapping& m, bool is_b) {
  const Layout now = is_b ? m.b : m.a, read = m.layout_as_read(is_b);
  const int64_t bytes = (is_col_dense(read) ? (is_b ? m.cols : m.rows) : m.signature.k) * m.signature.input_bytes();
  const Kind kind = m.signature.kind;
  const double packing = kind == Kind::kFp8 || (kind == Kind::kInt8 && !is_b) ? 0.51
                         : kind == Kind::kInt4 && !is_b                       ? 0.27
                                                                              : 1;
  const bool in_own_order = packing < 1 || (is_b && m.spec.family == Family::kHopperSplit);
  return {is_col_dense(read),
          !is_aligned(read),
          !in_own_order && (read == now ? bytes : repacked_pitch(bytes)) % 128 != 0,
          double(bytes),
          is_col_dense(read) != is_col_dense(now) ? m.repacked_bytes(is_b) : 0,
          packing};
}

double row_fill(const Mapping& m) { return std::min(m.rows / m.spec.rows, 1.0); }
double col_fill(const Mapping& m) { return std::min(m.cols * (m.signature.gated() ? 2 : 1) / m.spec.cols, 1.0); }

// What a block of K costs on its way from L2, in bytes of a plain load.
double block_traffic(const Mapping& m, const Side& operand, double extent) {
  if (!uses_tma(m.spec)) {
    const double k = std::min<double>(m.signature.k * m.signature.input_bytes(), m.block_bytes);
    return extent * k * 1.88 * (1 + 0.224 * operand.off_lines);
  }
  // The TMA unit's time goes by rows, and those that it must fill in take longer.
  const double rows = operand.col_dense ? std::ceil(extent * m.signature.input_bytes() / 128) * m.block_bytes /
                                              m.signature.input_bytes()
                                        : extent * m.block_bytes / 128;
  const double short_rows = 1 / std::ceil(operand.row_bytes / 128) * (std::fmod(operand.row_bytes, 128) > 0);
  return rows * 128 * operand.packing * (1 + 0.656 * operand.off_lines + 1.38 * short_rows);
}

// One block of K of one tile: its arithmetic, or its way from L2.
double block_time(const Mapping& m, const Card& card, const Side& a, const Side& b, double active) {
  const KernelSpec& spec = m.spec;
  double math = costs_of(spec).block * (1 + 0.203 * active / card.multiprocessors);  // a busy card lowers its clock
  math *= kH100.mma_sync / kH100.card.multiprocessors / (rates_of(card).mma_sync / card.multiprocessors);
  if (uses_tma(spec)) {
    math *= 1 + 0.00963 * (a.col_dense + b.col_dense);
    // Multicast ties two blocks' pipelines together, which pays only if B is large.
    if (m.plan.multicast > 1) math *= m.b_bytes / m.signature.batch < 2e6 ? 1.22 : 1.07;
    if (m.plan.stream)
      math *= 1 + 0.0148 * std::min(1.0, card.multiprocessors / m.tiles);  // its tiles share less in L2
    if (m.signature.kind == Kind::kInt8) math *= 0.822 * m.block_bytes / spec.k_bytes;
    if (a.unaligned) math += spec.family == Family::kHopperSplit ? 1.5 : 0.758;  // the copiers
  } else if (spec.stages > 0) {
    math *= (1 + 0.347 * (a.unaligned + b.unaligned)) * (m.signature.tf32 ? 0.564 : 1);
  } else {
    math *= 1 + 0.451 * ((a.unaligned || a.col_dense) + (b.unaligned || b.col_dense));
    math *= 0.253 + 0.506 * std::min(1.0, double(m.signature.k) * m.signature.input_bytes() / spec.k_bytes);
    if (spec.family == Family::kPortableFloat && card.capability != 90) math *= 2;  // float64 at half Hopper's rate
  }
  const bool splits = spec.family == Family::kHopperSplit;
  const double b_traffic = splits ? spec.cols * spec.k_bytes : block_traffic(m, b, spec.cols * col_fill(m));
  const double reloads = m.b_stays() ? std::min(1.0, 2.57 * active / m.tiles) : 1;
  const double traffic = block_traffic(m, a, spec.rows * (splits ? 1 : row_fill(m))) +
                         b_traffic * reloads * (m.plan.multicast > 1 ? 0.52 : 1);
  const double feed = traffic * (1 / 9.73e5 + active / 1.61e7);
  return soft_max(math, feed, 2.88);
}

// The least time from one block of K to the next, however idle the multiprocessor: its producer's, and memory's
// latency.
double block_latency(const Mapping& m, const Side& a, const Side& b) {
  if (m.spec.stages == 0) return 0.779 * (1 + 0.073 * (a.unaligned + b.unaligned));
  if (!uses_tma(m.spec)) return 0.449;
  const double boxes = a.col_dense * m.spec.rows * row_fill(m) * m.signature.input_bytes() / 128;
  return (m.spec.family == Family::kHopper ? 0.0271 : 0.293) + 0.0111 * boxes +
         0.899 / m.spec.stages * (1 + 0.0181 * (a.off_lines + b.off_lines));
}

// How much longer than the kernel's quickest epilogue this one takes.
double epilogue_factor(const Mapping& m) {
  Signature s = m.signature;
  Layout out = m.out;
  if (m.plan.slices > 1)
    s.epilogue = {}, s.epilogue.has_vectors = false, s.output = DType::kFloat32, out = Layout::kRow;
  const hopper::Unrolled form{s.epilogue.activation, hopper::store_for(out),
                              lie_along_rows(s.epilogue.has_vectors, m.plan.swap, out), s.epilogue.saves_preactivation,
                              s.gated()};
  const bool is_linear = form.activation == Activation::kPRelu || form.activation == Activation::kRelu;
  const double factor = (s.output_bytes() == 4 ? 1.05 : 1) * (is_linear ? 1 : 1.27) *
                        (form.saves_preactivation ? 1.25 : 1) *
                        (col_fill(m) / (m.plan.split > 1 ? std::min(m.plan.split, (m.spec.cols + 63) / 64) : 1) + 1.13);
  if (!uses_tma(m.spec)) return factor * (is_aligned(out) ? 0.728 : 1.12);
  const bool bulk = form.store == hopper::Store::kBulk, transposed = form.store == hopper::Store::kTransposed;
  if (s.epilogue.adds_c || find_unrolled(form, m.spec, out, m.rows, s.output_bytes()) < 0) {
    return factor * (bulk ? 3.39 : transposed ? 4.52 : 4.01);
  }
  // The general epilogue finishes the edges of a copied tile.
  return factor * (bulk ? 1 : transposed ? (is_aligned(out) ? 1.62 : 3.35) : 2.42 + 2.26 / m.col_tiles);
}

// Many thread blocks that load the same few cache lines queue for them.
double crowding_time(const Mapping& m, const Side& operand, double loads) {
  return 0.000685 * loads * std::max(1.0, 128 / std::max(operand.row_bytes, 16.0)) / std::max(1.0, m.blocks / 4);
}

// Streamed tiles that share an operand reach its parts at different times, so what L2 cannot hold is read again.
double reread_bytes(const Mapping& m, const Card& card, double a_bytes, double b_bytes) {
  const double streamed = m.plan.stream * std::fmod(m.tiles, card.multiprocessors * blocks_per_sm(m.spec)) / m.tiles;
  return 0.227 * streamed *
         (std::max(a_bytes - kCacheBytes, 0.0) * (m.col_tiles - 1) +
          std::max(b_bytes - kCacheBytes, 0.0) * (m.row_tiles / m.plan.multicast - 1));
}

double memory_time(const Mapping& m, const Card& card, const Side& a, const Side& b) {
  const double a_bytes = m.a_bytes * a.packing, b_bytes = m.b_bytes * b.packing;
  const double written =
      0.901 * (is_aligned(m.out) ? 1 : 1.88) * m.out_bytes * (1 + m.signature.epilogue.saves_preactivation);
  // Streamed tiles drift apart along K, so neighbours no longer read the same pages of memory together.
  const double scatter = 1 + 0.0653 * (m.plan.stream && (a.col_dense || b.col_dense));
  // Tiles that lie side by side in a dense column share the cache lines at their edges, if they meet in time.
  const double shared_lines = 0.0569 * (a.col_dense * a.off_lines * a_bytes * 64 / m.spec.rows +
                                        b.col_dense * b.off_lines * b_bytes * 64 / m.spec.cols);
  return (a_bytes + b_bytes + shared_lines + reread_bytes(m, card, a_bytes, b_bytes) + written) /
         (kMemoryRate * rates_of(card).memory / kH100.memory) * scatter;
}

double join_time(const Mapping& m, double stream_parts) {
  const double tile_bytes = 4.0 * m.spec.rows * m.spec.cols;
  if (m.plan.split > 1) {
    return 0.357 + 0.0684 * m.plan.split + tile_bytes * row_fill(m) * col_fill(m) * (1 - 1.0 / m.plan.split) / 2.38e4;
  }
  if (m.plan.stream) return 1.94 + std::ceil(stream_parts) * (0.098 + tile_bytes / 8.04e4);
  return m.plan.slices > 1 ? 1.83 + 0.0186 * m.plan.slices + m.slice_bytes() / 1.55e6 : 0;
}

double preparing_time(const Mapping& m, double transposed_bytes) {
  const double repacked = m.repacked_bytes(false) + m.repacked_bytes(true), presplit = m.presplit_bytes();
  const double quantized = m.signature.kind == Kind::kFp8 ? 2 + m.signature.m * m.signature.k / 9e5 : 0;
  const double repacking = repacked > 0 ? 1.2 + repacked / 2.01e6 + transposed_bytes / 3.1e6 : 0;
  if (presplit == 0) return repacking + quantized;
  return repacking * 1.26 + 0.708 + 0.00772 * m.spec.cols + presplit / 1.28e6;  // the two run side by side
}

}  // namespace

double modelled_time(const Mapping& m, const Card& card) {
  const auto [blocks, active, turns, load, stream_parts] = occupancy(m, card);
  const Side a = side(m, false), b = side(m, true);
  const double k = std::ceil(m.blocks / m.parts), products = k * block_time(m, card, a, b, active);
  const double factor = epilogue_factor(m), last_finish = factor * costs_of(m.spec).last_finish,
               finish = factor * costs_of(m.spec).finish;
  const double working = m.spec.pingpong ? load * std::max(products + finish, (products + last_finish) / 2)
                                         : load * products + (std::ceil(load - 1e-9) - 1) * finish;
  const double waiting = turns * (k * block_latency(m, a, b) + (uses_tma(m.spec) ? 0.276 : 0.67));
  const double busy = soft_max(working, waiting, 1.72), memory = memory_time(m, card, a, b);
  double time = costs_of(m.spec).start + soft_max(busy, memory,
                                                  m.spec.pingpong             ? 3.24
                                                  : blocks_per_sm(m.spec) > 1 ? 3.98
                                                                              : 2.76);
  time += last_finish + join_time(m, stream_parts) + (m.plan.multicast > 1 ? 0.0947 : 0);
  // Each thread block walks through the offsets of the groups.
  if (m.signature.grouped())
    time += m.signature.batch * (uses_tma(m.spec) ? 0.0735 : 0.0456 * std::ceil(m.tiles / blocks));
  // Room for a second block lets the next kernel start early, and fetch its first operands meanwhile.
  if (blocks_per_sm(m.spec) > 1 && blocks > card.multiprocessors)
    time += uses_tma(m.spec) ? 0.116 + std::min(0.0564 * memory, 0.771) : 0.177;
  time += (uses_tma(m.spec) ? 0.34 : 0.329) * active / card.multiprocessors;  // the last block starts later
  if (uses_tma(m.spec)) time += crowding_time(m, a, m.col_tiles);
  if (m.spec.family == Family::kHopper) {
    const double loads = m.b_stays() ? std::min(m.row_tiles, blocks / m.col_tiles) : m.row_tiles;
    time += crowding_time(m, b, loads / m.plan.multicast);
  }
  return time + preparing_time(m, a.transposed_bytes + b.transposed_bytes);
}

double modelled_time(const LibraryMapping& m, const Card& card) {
  const Signature& s = m.signature;
  const CardRates rates = rates_of(card);
  const bool on_tensor_cores = s.input != DType::kFloat32 || s.tf32;
  const bool aligned = (is_aligned(s.a) && is_aligned(s.b) && is_aligned(s.out));
  const double rate = !on_tensor_cores ? rates.float32 : (s.tf32 ? rates.tf32 : rates.half) * (aligned ? 1 : 0.2);
  const double math =
      2e-6 * m.products * s.batch * std::max<double>(s.m, 32) * std::max<double>(s.n, 32) * (s.k + 32) / rate;
  const double written = m.has_pass ? 4 * m.products * m.outputs : m.out_bytes, memory = rates.memory * 0.9e6;
  const double repacked = m.repacked_bytes();
  return 4 * m.products +
         soft_max(math, (m.a_bytes + m.b_bytes + written) / memory, 2) * (runs_on(Architecture::kSm90a, card) ? 4 : 1) +
         m.has_pass * (2 + (written + m.out_bytes) / memory) + (repacked > 0) * (2 + 2 * repacked / memory);
}

}  // namespace fusedops
