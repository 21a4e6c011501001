// A plan's time is its start, the longest of three things that overlap (the multiprocessors' work, their waits for
// loads, and memory's traffic), its last epilogue, and any further passes. docs/planner.md says how it is fitted.
#include "cost_model.h"

#include <cstring>

#include "../hopper/unrolled.h"

namespace fusedops {
namespace {

constexpr double kLineBytes = 128;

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
    const double epilogue = epilogue_time();
    const double hidden = spec.pingpong ? c.pingpong : resident > 1 ? c.beside_another : 1;
    const double work =
        load * (stages * stage_time() + warps * c.warp_ns / 1000) + (std::ceil(load) - 1) * epilogue * hidden;
    const double waiting = turns * (c.tile + stages * (kernel.stage + c.latency / std::max(spec.stages, 1)));
    const double cores = overlapped(work, waiting, c.work_with_waiting);
    return start_time() + overlapped(cores, memory_time(), c.cores_with_memory) + c.last_tile * epilogue +
           joining_time() + preparing_time();
  }

  // A group of threads shares out the K of each output element, four loads to a thread (portable/thin.cu).
  double untiled_time() const {
    const bool in_packs = m.a == Layout::kRow && m.b == Layout::kRow;
    const double k = std::max(1.0 * s.k / m.parts, 1.0), loads = in_packs ? std::ceil(k * s.input_bytes() / 16) : k;
    const double resident_threads = slots * 256, widest = std::clamp(resident_threads / units, 32.0, 256.0);
    const double group = std::exp2(std::ceil(std::log2(std::clamp(loads / 4, 1.0, widest)))), threads = units * group;
    const auto lines_of = [&](Layout layout) {
      return in_packs ? 4 : is_col_dense(layout) ? std::min(group, 32.0) : 1;
    };
    const double l1_bytes = units * loads / 32 * (lines_of(m.a) + lines_of(m.b)) * kLineBytes;
    const double work = (microseconds(l1_bytes, kernel.operand_gb_s) + threads * kernel.epilogue_ns / 1000) / sms +
                        2e-6 * units * k / (kernel.share * card.*kernel.unit);
    const double waiting = std::max(threads / resident_threads, 1.0) * std::ceil(loads / group / 4) * kernel.stage;
    const double memory = microseconds(m.a_bytes + m.b_bytes + m.out_bytes, card.memory * 1000);
    return kernel.start + std::hypot(work, waiting, memory) + joining_time();
  }

  const Mapping& m;
  const KernelSpec& spec = m.spec;
  const Signature& s = m.signature;
  const CardRates& card;
  const KernelCosts& kernel;
  const ArchitectureCosts& c;

  // How the tiles fill the card. Clusters of over two leave one multiprocessor in eleven idle.
  const double sms = card.card.multiprocessors, usable = sms * (m.plan.split > 2 ? 10.0 / 11 : 1);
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
  const double col_fill = m.cols * (s.gated() ? 2 : 1) / m.col_tiles / spec.cols;

  static double rounded_up(double count, double share) {
    return count + std::min(share, 1.0) * (std::ceil(count) - count);
  }
  double waves(double width) const { return units <= width ? 1 : rounded_up(units / width, c.last_wave); }

  double blocks_that_fit() const {
    const int kilobytes = spec.stages * (spec.rows + spec.cols) * spec.k_bytes / 1024 + 1;
    return uses_tma(spec) ? blocks_per_sm(spec) : std::clamp(card.shared_kb / kilobytes, 1, blocks_per_sm(spec));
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
      traffic *= 1 + off_lines * (c.off_lines + c.short_rows / std::ceil(length / kLineBytes));
    } else {
      bytes = 0;
    }
    if (is_b)
      traffic *= (m.b_stays() ? std::min(1.0, blocks / m.tiles) : 1) * (m.plan.multicast > 1 ? c.multicast_traffic : 1);
    traffic *= 1 + c.a_traffic * !is_b;
    return microseconds(traffic, c.sm_gb_s) +
           microseconds(traffic * active / sms, c.l2_gb_s * sms / kH100.card.multiprocessors) +
           !is_aligned(layout) * bytes * c.unaligned_ns / 1000;
  }

  // One stage of one tile, with a multiprocessor to itself.
  double stage_time() const {
    const auto unit = s.tf32 && spec.family == Family::kHopper ? &CardRates::tf32 : kernel.unit;
    const double h100_rate = kH100.*unit / kH100.card.multiprocessors;
    // A kernel is taken to reach no greater share of another card's rate than of an H100's.
    const double slowdown = h100_rate / (card.*unit / sms);
    const double arithmetic =
        2e-6 * spec.rows * spec.cols * m.block_bytes / s.input_bytes() / (kernel.share * h100_rate);
    const double operands = microseconds((spec.rows + spec.cols) * m.block_bytes, kernel.operand_gb_s);
    const double math = overlapped(arithmetic, operands, 4) * (1 + c.clock_loss * active / sms) *
                        (m.plan.multicast > 1 ? c.multicast_stall : 1) *
                        (s.input_bytes() == 4 && is_col_dense(m.layout_as_read(false)) ? c.transposed_float32 : 1);
    return overlapped(math, feed_time(false) + feed_time(true), c.math_with_feed) * std::max(slowdown, 1.0);
  }

  double epilogue_time() const {
    const bool sliced = m.plan.slices > 1;  // the kernel then stores plain float32 sums
    const EpilogueTraits epilogue = sliced ? EpilogueTraits{Activation::kPRelu, false} : s.epilogue;
    const Layout out = sliced ? Layout::kRow : m.out;
    const int out_bytes = sliced ? 4 : s.output_bytes();
    const hopper::Unrolled form{epilogue.activation, hopper::store_for(out),
                                lie_along_rows(epilogue.has_vectors, m.plan.swap, out), epilogue.saves_preactivation,
                                s.gated()};
    const double filled = col_fill / std::min(m.plan.split, (spec.cols + 63) / 64);
    double time = spec.rows * (spec.cols * filled + c.tile_columns) * kernel.epilogue_ns / 1000;
    if (out_bytes == 4) time *= c.float32_out;
    if (form.activation != Activation::kPRelu && form.activation != Activation::kRelu) time *= c.nonlinear;
    if (form.saves_preactivation) time *= c.float32_out;  // twice the bytes, too
    if (uses_tma(spec) && (epilogue.adds_c || find_unrolled(form, spec, out, m.rows, out_bytes) < 0)) {
      return time * c.rolled_loop * (out == Layout::kColUnaligned ? c.scattered_store : 1);
    }
    return time * (is_aligned(out) ? 1 : c.unaligned_store) * (is_col_dense(out) ? c.transposed_store : 1);
  }

  double memory_time() const {
    // A group without rows has its matrix left unread.
    const double in_use = s.grouped() ? std::min(1.0 * s.m / s.batch, 1.0) : 1;
    const double a = m.a_bytes * packing(false) * (m.plan.swap ? in_use : 1);
    const double b = m.b_bytes * packing(true) * (m.plan.swap ? 1 : in_use);
    // Streamed tiles that share an operand reach its parts at different times. Half of L2 is near each multiprocessor.
    const double reach = card.cache_mb * 0.5e6, streamed = m.plan.stream * std::fmod(m.tiles, slots) / m.tiles;
    const double reread =
        std::max(a - reach, 0.0) * (m.col_tiles - 1) + std::max(b - reach, 0.0) * (m.row_tiles / m.plan.multicast - 1);
    const double written =
        m.out_bytes * (1 + s.epilogue.saves_preactivation) * (is_aligned(m.out) ? 1 : c.unaligned_write);
    return microseconds((a + b + c.stream_rereads * streamed * reread) / c.read_share + written / c.write_share,
                        card.memory * 1000);
  }

  double start_time() const {
    // Thread blocks that load the same few cache lines queue for them.
    const auto queue = [&](bool is_b, double readers) {
      const double sharers = s.grouped() ? 1 : m.batch / std::min(is_b ? m.b_count : m.a_count, m.batch);
      return sharers * readers * std::max(1.0, kLineBytes / std::max(row_bytes(is_b), 16.0)) /
             std::max(1.0, m.blocks / 4);
    };
    const double b_readers = m.b_stays() ? std::min(m.row_tiles, blocks / m.col_tiles) : m.row_tiles;
    const double queued =
        queue(false, m.col_tiles) + (m.presplit_bytes() ? 0 : queue(true, b_readers / m.plan.multicast));
    return kernel.start + c.ramp * active / sms + c.second_block * (blocks > sms) +
           c.cluster_ramp * (m.plan.split > 1) * blocks / sms + c.crowding_ns * queued / 1000 +
           c.cluster_start * (m.plan.multicast * m.plan.split - 1);
  }

  double joining_time() const {
    const double tile_bytes = 4.0 * spec.rows * spec.cols;
    if (m.plan.split > 1)
      return microseconds(tile_bytes * row_fill * col_fill * (1 - 1.0 / m.plan.split), c.cluster_gb_s);
    if (m.plan.stream) return c.fixup_start + std::ceil(stream_parts) * microseconds(tile_bytes, c.fixup_gb_s);
    return m.plan.slices > 1 ? c.pass_start + c.slice * m.plan.slices + pass(m.slice_bytes(), c.slice_gb_s) : 0;
  }

  double pass(double bytes, double gb_s) const { return microseconds(bytes, gb_s * card.memory / kH100.memory); }

  double preparing_time() const {
    double time = 0;
    for (const bool is_b : {false, true}) {
      const bool transposes = is_col_dense(m.layout_as_read(is_b)) != is_col_dense(is_b ? m.b : m.a);
      time += pass(m.repacked_bytes(is_b) * (1 + transposes * c.transposed_row_bytes / row_bytes(is_b)),
                   transposes ? c.transpose_gb_s : c.repack_gb_s);
    }
    if (time > 0) time += c.pass_start;
    if (m.presplit_bytes()) time += c.pass_start + pass(m.presplit_bytes(), c.presplit_gb_s);
    if (m.narrowed_bytes()) time += c.pass_start + pass(m.narrowed_bytes(), c.narrow_gb_s);
    if (s.has_offsets()) time += c.pass_start + c.group_ns * s.batch / 1000;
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
  const double rate = c.share * (is_half ? card.half : s.tf32 ? card.tf32 : card.float32) / (aligned ? 1 : c.unaligned);
  const double area = std::hypot(s.m, c.tile_side) * std::hypot(s.n, c.tile_side);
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
