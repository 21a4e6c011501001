// A plan's time is its start, the longest of three things that overlap (the multiprocessors' work, their waits for
// loads, and memory's traffic), its last epilogue, and any further passes. docs/planner.md says how it is fitted.
#include "cost_model.h"

#include <cstring>

#include "../hopper/unrolled.h"
#include "../portable/thin.h"

namespace fusedops {
namespace {

constexpr double kLineBytes = 128, kSectorBytes = 32;
constexpr double kCrowdedBytes = 4096;  // an operand this small is served no faster than one line of it

double microseconds(double bytes, double gb_s) { return bytes / gb_s / 1000; }

double overlapped(double x, double y, double power) {
  const double longer = std::max(x, y);
  return longer * std::pow(1 + std::pow(float(std::min(x, y) / longer), float(power)), float(1 / power));
}

const KernelCosts& costs_of(const KernelSpec& spec, const Costs& costs) {
  const KernelCosts* best = &costs.kernels.front();
  size_t longest = 0;
  for (const KernelCosts& row : costs.kernels) {
    const size_t length = std::strlen(row.prefix);
    if (length > longest && !std::strncmp(row.prefix, spec.name, length)) best = &row, longest = length;
  }
  return *best;
}

class KernelModel {
 public:
  KernelModel(const Mapping& mapping, const CardRates& card, const Costs& costs)
      : m(mapping), card(card), kernel(costs_of(spec, costs)), c(uses_tma(spec) ? costs.sm90a : costs.sm80) {}

  double time() const { return spec.rows * spec.cols == 1 ? untiled_time() : tiled_time(); }

 private:
  double tiled_time() const {
    const double epilogue = epilogue_time() + repair_time();
    const double exposed = spec.pingpong ? 0 : resident > 1 ? c.beside_another : 1;
    const double each_tile = warps * c.warp_ns / 1000 + (m.plan.multicast - 1) * c.multicast_stall;
    const double work = stages * all_tiles_stage_time() + load * each_tile + (std::ceil(load) - 1) * epilogue * exposed;
    const double own_epilogues = std::max(turns - 1, 0.0) * epilogue * c.own_epilogue / (1 + spec.pingpong);
    const double waiting = (turns + straddled_tiles()) * (c.tile + stages * stage_wait()) + own_epilogues;
    const double cores = overlapped(work, waiting, c.work_with_waiting) + store_stall_time();
    const double memory = memory_time() + crowding_time(false) + crowding_time(true);
    const double launch = overlapped(cores, memory, c.cores_with_memory) + c.last_tile * epilogue + joining_time();
    const double packed = m.plan.split > 2 ? c.full_clusters * std::pow(std::min(units / slots, 1.0), 8) : 0;
    return start_time() + m.launches * launch * (1 + packed) + grouping_time() + preparing_time() +
           second_kernel_time();
  }

  // A team of threads shares out the K of each output element.
  double untiled_time() const {
    const bool in_packs = m.a == Layout::kRow && m.b == Layout::kRow;
    const double k = std::max(1.0 * s.k / m.parts, 1.0), loads = in_packs ? std::ceil(k * s.input_bytes() / 16) : k;
    const double resident_threads = slots * thin::kThreads;
    const double team = 1 << thin::team_bits(loads, units, slots), threads = units * team;
    const auto lines_of = [&](Layout layout) { return in_packs ? 4 : is_col_dense(layout) ? std::min(team, 32.0) : 1; };
    const double l1_bytes = units * loads / 32 * (lines_of(m.a) + lines_of(m.b)) * kLineBytes;
    const double work = (microseconds(l1_bytes, kernel.operand_gb_s) + threads * kernel.epilogue_ns / 1000) / sms +
                        2e-6 * units * k / (kernel.share * card.*kernel.unit);
    const double rounds = std::ceil(loads / team / thin::kLoads);
    const double waiting = std::max(threads / resident_threads, 1.0) * (rounds * kernel.stage + grouping_time());
    const double memory = microseconds(m.a_bytes + m.b_bytes * groups_in_use() + m.out_bytes, card.memory * 1000);
    return kernel.start + std::hypot(work, waiting, memory) + second_kernel_time();
  }

  const Mapping& m;
  const KernelSpec& spec = m.spec;
  const Signature& s = m.signature;
  const CardRates& card;
  const KernelCosts& kernel;
  const ArchitectureCosts& c;

  const bool is_plain_small = is_small(spec) && s.kind == Kind::kPlain;

  // A kernel is taken to reach no greater share of another card's rate than of an H100's.
  double CardRates::* const unit = s.tf32 && spec.family == Family::kHopper ? &CardRates::tf32 : kernel.unit;
  const double h100_rate = kH100.*unit / kH100.card.multiprocessors;
  const double slowdown = std::max(h100_rate / (card.*unit / card.card.multiprocessors), 1.0);

  // How the tiles fill the card.
  const double sms = card.card.multiprocessors;
  const double usable = std::max(clusters_at_once(m.plan.split, card.card), 1) * m.plan.split;
  const double resident = blocks_that_fit();
  const double slots = usable * resident, units = m.tiles * m.parts;
  const double stream_parts =
      m.plan.stream ? std::min<double>(slots / std::max(std::fmod(units, slots), 1.0), kMaxStreamParts) : 1;
  const double blocks = std::min(units * stream_parts, slots), active = std::min(blocks, sms);
  // Tiles of the busiest thread block, and of the busiest multiprocessor.
  const double turns = m.plan.stream ? std::floor(units / slots) + 1 / stream_parts : waves(slots);
  const double load = m.plan.stream ? turns * std::ceil(blocks / usable) : waves(usable);
  const double stages = rounded_up(std::max(1.0 * s.k * s.input_bytes(), 16.0) / m.block_bytes / m.parts, c.empty_k);
  const double warps = uses_tma(spec) ? 4 * (spec.pingpong ? 1 : spec.consumers) : spec.buffers;
  const double row_fill = m.rows / m.row_tiles / spec.rows;
  const double width = m.cols * m.sides / spec.cols, col_fill = width / m.col_tiles;

  static double rounded_up(double count, double share) {
    return count + std::min(share, 1.0) * (std::ceil(count) - count);
  }
  double waves(double width) const { return units <= width ? 1 : rounded_up(units / width, c.last_wave); }

  // The least between two stages. No asynchronous copy takes two bytes, so the loads of odd rows overlap with nothing.
  double stage_wait() const {
    const double own = kernel.stage + c.latency / spec.stages;
    if (!reads_unaligned(spec)) return own * (uses_tma(spec) ? 1 : slowdown);  // such tiles wait for their own products
    return own + (has_odd_rows(false) + has_odd_rows(true)) * c.blocking_load;
  }

  bool has_odd_rows(bool is_b) const { return !is_aligned(m.layout_as_read(is_b)) && !m.in_words(is_b); }

  double blocks_that_fit() const {
    const int kilobytes = spec.stages * (spec.rows + spec.cols) * spec.k_bytes / 1024 + 1;
    return uses_tma(spec) || is_quantized(spec) ? blocks_per_sm(spec)
                                                : std::clamp(card.shared_kb / kilobytes, 1, blocks_per_sm(spec));
  }

  // The share of an operand's bytes that quantising or narrowing leaves.
  double packing(bool is_b) const {
    if (s.kind == Kind::kFp8 || is_narrowed(spec)) return 0.5;
    return is_b || !s.quantized() ? 1 : s.kind == Kind::kInt4 ? 0.25 : 0.5;
  }

  double row_bytes(bool is_b) const {
    return (is_col_dense(m.layout_as_read(is_b)) ? (is_b ? m.cols : m.rows) : s.k) * s.input_bytes();
  }

  // One stage of one operand, on its way from L2.
  double feed_time(bool is_b) const {
    const double extent = is_b ? spec.cols * col_fill : spec.rows * row_fill, length = row_bytes(is_b);
    const Layout layout = m.layout_as_read(is_b);
    double bytes = extent * m.block_bytes * packing(is_b), traffic = bytes;
    if (packing(is_b) == 1 && !(is_b && m.presplit_bytes())) {
      const bool off_lines = std::fmod(length, kLineBytes) > 0 && !m.repacked_bytes(is_b);
      if (is_col_dense(layout)) traffic *= std::max(1.0, kLineBytes / (extent * s.input_bytes()));
      const bool off_sectors = std::fmod(length, kSectorBytes) > 0;
      traffic *= 1 + off_lines * (is_col_dense(layout) ? c.col_dense_off_lines : 1) *
                         (c.off_lines + off_sectors * c.off_sectors + c.short_rows / std::ceil(length / kLineBytes));
    } else {
      bytes = 0;
    }
    if (is_b)
      traffic *= (m.b_stays() ? std::min(1.0, blocks / m.tiles) : 1) * (m.plan.multicast > 1 ? c.multicast_traffic : 1);
    return microseconds(traffic * active / sms, c.l2_gb_s * sms / kH100.card.multiprocessors) +
           !is_aligned(layout) * bytes * c.unaligned_ns / 1000;
  }

  // What the last tile along an operand spends in each stage on rows that do not exist.
  double edge_time(bool is_b) const {
    const double count = is_b ? m.col_tiles : m.row_tiles, fill = is_b ? col_fill : row_fill;
    const int parts = is_b ? m.plan.multicast : 1;
    const bool is_padded = is_b ? is_split(spec) : is_quantized(spec), is_cut = count * parts == 1 && !is_split(spec);
    if (is_padded || is_cut || s.grouped()) return 0;
    const double missing = std::min(count * (1 - fill), 1.0 / parts) * (is_b ? spec.cols : spec.rows);
    return missing * m.block_bytes * packing(is_b) / kLineBytes * c.missing_row_ns / 1000;
  }

  // One stage of each tile of the busiest multiprocessor, which is taken to have a tile at each edge.
  double all_tiles_stage_time() const {
    const double usual = stage_time();
    double time = load * usual;
    for (const bool is_b : {false, true}) {
      const double tiles = std::max(load / (is_b ? m.col_tiles : m.row_tiles), std::min(load, 1.0));
      if (const double edge = edge_time(is_b)) time += tiles * (overlapped(usual, edge, c.edge_with_stage) - usual);
    }
    return time;
  }

  // One stage of one tile, with a multiprocessor to itself.
  double stage_time() const {
    const double arithmetic =
        2e-6 * spec.rows * spec.cols * m.block_bytes / s.input_bytes() / (kernel.share * h100_rate);
    const double operands = microseconds((spec.rows + spec.cols) * m.block_bytes, kernel.operand_gb_s);
    const double math = overlapped(arithmetic, operands, 4);
    return overlapped(math, feed_time(false) + feed_time(true), c.math_with_feed) * slowdown;
  }

  double epilogue_time() const {
    const bool sliced = m.is_joined();  // the kernel then stores plain float32 sums
    const EpilogueTraits epilogue = sliced ? EpilogueTraits{Activation::kPRelu, false} : s.epilogue;
    const Layout out = m.out;
    const int out_bytes = sliced ? 4 : s.output_bytes();
    const hopper::Unrolled form{epilogue.activation, hopper::store_for(out),
                                lie_along_rows(epilogue.has_vectors, m.plan.swap, out), epilogue.saves_preactivation,
                                m.sides > 1};
    // Persistent thread blocks take tiles in turn, so the busiest may get none of the part-empty ones.
    const double filled =
        (uses_tma(spec) ? std::min(width, 1.0) : col_fill) / std::min(m.plan.split, (spec.cols + 63) / 64);
    double time = spec.rows * (spec.cols * filled + c.tile_columns) * kernel.epilogue_ns / 1000;
    if (spec.pingpong && spec.cols > 128) time *= c.wide_pingpong;
    if (out_bytes == 4) time *= c.float32_out;
    if (form.activation != Activation::kPRelu && form.activation != Activation::kRelu) time *= c.nonlinear;
    if (form.saves_preactivation) time *= c.float32_out;  // twice the bytes, too
    if (uses_tma(spec) && (epilogue.adds_c || find_unrolled(form, spec, out, m.rows, out_bytes) < 0)) {
      return time * c.rolled_loop * (out == Layout::kColUnaligned ? c.scattered_store : 1);
    }
    if (!uses_tma(spec) && form.vectors_along_rows) time *= c.rolled_loop;
    if (form.store == hopper::Store::kCopied && col_fill < 1)
      time += spec.rows * c.edge_columns * kernel.epilogue_ns / 1000;
    return time * (is_aligned(out) ? 1 : c.unaligned_store) * (is_col_dense(out) ? c.transposed_store : 1);
  }

  // A sum of few terms has little mass to vouch for it, so a split kernel computes more of them again.
  double repair_time() const {
    const double elements = spec.rows * row_fill * spec.cols * col_fill;
    return is_split(spec) ? elements * std::exp2(-0.5 * s.k) * c.repair_ns / 1000 : 0;
  }

  // A group without rows has its matrix left unread.
  double groups_in_use() const { return s.grouped() ? std::min(1.0 * s.m / s.batch, 1.0) : 1; }

  // An operand's first trip from memory.
  double read_bytes(bool is_b) const {
    const double bytes = (is_b ? m.b_bytes : m.a_bytes) * packing(is_b) * (is_b != m.plan.swap ? groups_in_use() : 1);
    if (!is_b || !s.grouped() || !finds_groups(spec)) return bytes;
    return bytes * (1 + c.straddle_rereads * std::clamp(m.row_tiles / s.batch - 1, 0.0, 1.0));
  }

  // Memory is slower where each request is a short piece of a long row.
  double piecemeal(bool is_b) const {
    const bool col_dense = is_col_dense(m.layout_as_read(is_b));
    const double piece = col_dense ? (is_b ? spec.cols : spec.rows) * s.input_bytes() : m.block_bytes;
    return row_bytes(is_b) > 2 * piece && packing(is_b) == 1 ? c.long_rows * kLineBytes / piece : 0;
  }

  // Tiles that share an operand reach it at different times if they are streamed, or lie in a small kernel's grid,
  // which runs through the batch first and the columns last.
  double reread_bytes(double a, double b) const {
    const double of_a = beyond_l2(a) * (m.col_tiles - 1), of_b = beyond_l2(b) * (m.row_tiles / m.plan.multicast - 1);
    if (is_plain_small) return of_a + (m.b_count > 1) * of_b;
    return m.plan.stream * std::fmod(m.tiles, slots) / m.tiles * (of_a + of_b);
  }

  double memory_time() const {
    const double a = read_bytes(false), b = read_bytes(true);
    const double read = a * (1 + piecemeal(false)) + b * (c.b_reads + piecemeal(true)) + c.rereads * reread_bytes(a, b);
    const bool off_sectors = std::fmod((is_col_dense(m.out) ? m.rows : m.cols) * s.output_bytes(), kSectorBytes) > 0;
    const double waste = !is_aligned(m.out) ? c.unaligned_write : off_sectors ? c.write_off_sectors : 1;
    const double parted =
        is_plain_small && off_sectors && m.col_tiles > 1 ? c.parted_write * beyond_l2(m.out_bytes) : 0;
    const double written = (m.out_bytes * waste + parted) * (1 + s.epilogue.saves_preactivation);
    return microseconds(read / c.read_share + written / c.write_share, card.memory * 1000);
  }

  // Half of L2 is near each multiprocessor.
  double beyond_l2(double bytes) const { return std::max(bytes - card.cache_mb * 0.5e6, 0.0); }

  // With nothing beside it to run meanwhile, a thread block stores in bursts that L2 cannot take up.
  double store_stall_time() const {
    return spec.pingpong || resident > 1 ? 0
                                         : c.store_bursts * microseconds(beyond_l2(m.out_bytes), card.memory * 1000);
  }

  // Thread blocks that load the same few cache lines queue for them. Narrow loads go through L1, and so do not.
  double crowding_time(bool is_b) const {
    const bool is_prepared = packing(is_b) < 1 || (is_b && m.presplit_bytes());
    if (!is_aligned(m.layout_as_read(is_b)) || is_prepared || s.grouped()) return 0;
    if (is_small(spec) && (is_b ? m.b_bytes : m.a_bytes) <= kMaxBytesViaL1) return 0;
    const double b_readers = m.b_stays() ? blocks / m.col_tiles : m.row_tiles * m.batch;
    const double readers = is_b ? b_readers / m.plan.multicast / m.b_count : m.col_tiles * m.batch / m.a_count;
    const double bytes = is_b ? m.b_bytes : m.a_bytes, length = std::max(row_bytes(is_b), 16.0);
    const double requests = readers * bytes / length * std::ceil(length / kLineBytes) / (1 + bytes / kCrowdedBytes);
    const bool off_sectors = std::fmod(length, kSectorBytes) > 0 && !m.repacks(is_b);
    return requests * (off_sectors ? c.crowding_off_sectors_ns : c.crowding_ns) / 1000;
  }

  double start_time() const {
    return kernel.start + c.ramp * active / sms + c.cluster_ramp * (m.plan.split > 1) * blocks / sms +
           c.cluster_start * (m.plan.multicast * m.plan.split - 1);
  }

  double joining_time() const {
    if (m.plan.split > 1) return c.cluster_piece * spec.cols / 64;
    const double each_part = microseconds(4.0 * spec.rows * spec.cols, c.fixup_gb_s);
    return m.plan.stream ? c.fixup_start + std::ceil(stream_parts) * each_part : 0;
  }

  double second_kernel_time() const {
    if (!m.is_joined()) return 0;
    const double written = m.out_bytes * (is_col_dense(s.out) != m.plan.swap ? c.scattered_join : 1);
    return c.pass_start + c.slice * m.plan.slices + pass(m.slice_bytes() + written, c.slice_gb_s);
  }

  double straddled_tiles() const {
    return s.grouped() && finds_groups(spec) && s.batch > 1 ? c.straddle * m.unevenness() : 0;
  }

  double grouping_time() const {
    if (!s.has_offsets()) return 0;
    if (!finds_groups(spec)) return c.pass_start + c.group_ns * s.batch / 1000;
    return (is_small(spec) ? c.lookup : c.thin_lookup) + c.lookup_ns * s.batch / 1000;
  }

  double pass(double bytes, double gb_s) const { return microseconds(bytes, gb_s * card.memory / kH100.memory); }

  double preparing_time() const {
    double time = 0;
    for (const bool is_b : {false, true}) {
      const bool transposes = is_col_dense(m.layout_as_read(is_b)) != is_col_dense(is_b ? m.b : m.a);
      time += pass(m.repacked_bytes(is_b), transposes ? c.transpose_gb_s : c.repack_gb_s);
    }
    if (time > 0) time += c.pass_start;
    if (m.presplit_bytes()) time += c.pass_start + pass(m.presplit_bytes(), c.presplit_gb_s);
    if (m.narrowed_bytes()) time += c.pass_start + pass(m.narrowed_bytes(), c.narrow_gb_s);
    if (s.kind == Kind::kFp8) time += c.pass_start + pass(2.0 * s.m * s.k, c.quantize_gb_s);
    return time;
  }
};

}  // namespace

const Costs& fitted_costs() {
  static const Costs costs = {
#include "costs.inc"
  };
  return costs;
}

double modelled_time(const Mapping& mapping, const CardRates& card, const Costs& costs) {
  return KernelModel(mapping, card, costs).time();
}

double modelled_time(const LibraryMapping& m, const CardRates& card, const Costs& costs) {
  const Signature& s = m.signature;
  const bool is_half = s.input != DType::kFloat32;
  const LibraryCosts& c = is_half ? costs.library_half : s.tf32 ? costs.library_tf32 : costs.library_float32;
  const bool is_vector = std::min(s.m, s.n) == 1, aligned = is_aligned(s.a) && is_aligned(s.b) && is_aligned(s.out);
  const int64_t lengths = (is_col_dense(s.a) ? s.m : s.k) | (is_col_dense(s.b) ? s.k : s.n);
  const double slowdown = (!aligned                                      ? c.unaligned
                           : lengths * s.input_bytes() % int(kLineBytes) ? c.off_lines
                                                                         : 1) *
                          (is_col_dense(s.a) ? c.transposed : 1) * (is_col_dense(s.b) ? 1 : c.transposed);
  const double rate = c.share * (is_half ? card.half : s.tf32 ? card.tf32 : card.float32) / slowdown;
  const double idle = c.last_wave * card.card.multiprocessors * 128 * 128 / s.batch;
  const double area = std::hypot(s.m, c.tile_side) * std::hypot(s.n, c.tile_side) + idle;
  const double each = is_vector ? s.m * s.n * c.vector_ns / 1000 : 2e-6 * area * (s.k + c.tile_k) / rate;
  const double math = m.products * s.batch * (each + c.matrix_ns / 1000);
  const double written = m.has_pass ? 4 * m.products * m.outputs : m.out_bytes, memory_gb_s = card.memory * 1000;
  const double memory = microseconds(m.a_bytes + m.b_bytes + written, memory_gb_s * c.read_share);
  const auto pass = [&](double bytes) {
    return costs.library_pass_start + microseconds(bytes, memory_gb_s * costs.library_pass_share);
  };
  return m.products * (c.start + c.serial_k * std::sqrt(s.k)) + std::hypot(math, memory) +
         (m.has_pass ? pass(written + m.out_bytes) : 0) + (m.repacked_bytes() ? pass(2 * m.repacked_bytes()) : 0);
}

}  // namespace fusedops
