// Lists the legal plans for a problem.
#include "candidates.h"

#include "cards.h"
#include "cost_model.h"

namespace fusedops {
namespace {

constexpr double kMaxUnits = INT32_MAX;  // the scheduler's counters
constexpr int kMaxSplit = 8;             // the largest portable cluster
constexpr int kMaxOneWarpK = 512;  // over which one warp's float32 sum meets too many roundings for the error bound
constexpr int kMaxTf32Run = 4096;  // of K, that one warp may add up in the tensor cores, which truncate
constexpr int kMaxThinSide = 8;    // the thin kernel reads an operand again for each row or column of the other
constexpr int kMaxSmallIntegerRows = 1024;  // that kernel decodes the weight again for every 16
constexpr int kMaxStackedRows = 127;        // of each matrix; more fill most of their tiles as they are
constexpr int kMaxSwappedGatedRows = 256;   // with more, the sums' trip through memory costs more than a swap saves

// The model is fitted to normal data, and these plans lose more than others on real data.
double handicap(const Mapping& m) {
  if (is_narrowed(m.spec)) return 1.05;  // data of very wide range doubles its time
  // The caller's a is the likelier to hold zeros and small values, which cost less in the presplit operand. But both
  // operands of a weight gradient may, and only an unswapped plan has bands for that.
  const bool is_weight_gradient = is_col_dense(m.signature.a) && !is_col_dense(m.signature.b);
  return is_split(m.spec) && bool(m.plan.swap) == is_weight_gradient ? 1.04 : 1;
}

bool serves(const KernelSpec& spec, const Signature& s, const Card& card) {
  const bool is_float = s.input == DType::kFloat32, is_ungated = s.kind == Kind::kPlain || s.kind == Kind::kGrouped;
  if (!runs_on(architecture_of(spec.family), card) || is_quantized(spec) != s.quantized()) return false;
  if (s.k == 0 && !reads_unaligned(spec)) return false;
  if (spec.family == Family::kPortableHalf) return !is_float;
  if (spec.family == Family::kPortableTf32) return s.tf32;
  if (spec.family == Family::kPortableSplit) return is_float && s.k > 0 && s.kind != Kind::kGroupedOuter;
  if (spec.family == Family::kPortableFloat) return is_float;
  if (spec.family == Family::kPortableThin) {
    const int64_t rows = s.grouped() ? s.m / s.batch : s.m;
    return is_ungated && std::min(rows, s.n) <= kMaxThinSide;
  }
  if (std::max({s.batch, s.m, s.n, s.k}) > kMax32BitExtent) return false;
  if (is_narrowed(spec)) return s.tf32 && s.kind == Kind::kPlain;
  if (spec.family == Family::kSmallInteger)
    return !is_float && s.kind != Kind::kFp8 && !s.grouped() && s.m <= kMaxSmallIntegerRows &&
           s.k < kMax32BitExtent / 2;
  if (is_small(spec)) {
    const bool fits_grid = s.grouped() || (s.m <= kMaxGridSide * spec.rows && s.n <= kMaxGridSide * spec.cols);
    if (is_float && spec.consumers == 1 && s.k > kMaxOneWarpK) return false;
    if (spec.family == Family::kSmallTf32 && s.k > kMaxTf32Run * spec.consumers) return false;
    const bool dense = s.a != Layout::kStrided && s.b != Layout::kStrided;
    const bool has_precision =
        spec.family == Family::kSmallTf32 ? s.tf32 : is_float == (spec.family == Family::kSmallFloat);
    return is_ungated && (!s.grouped() || finds_groups(spec)) && has_precision && dense && fits_grid;
  }
  if (s.kind == Kind::kGroupedOuter && (is_float || spec.cols < 64)) return false;
  if (s.quantized()) return !is_float && (s.kind == Kind::kFp8) == (spec.family == Family::kHopperFp8);
  return (is_float && !s.tf32) == (spec.family == Family::kHopperSplit);
}

template <typename AnyMapping>
double scratch_limit(const AnyMapping& m) {
  return 2 * (m.a_bytes + m.b_bytes + m.out_bytes) + (30 << 20);
}

bool within_limits(const Mapping& m, const Card& card) {
  const double groups = m.signature.grouped() ? m.signature.batch * (m.plan.swap ? m.row_tiles : m.col_tiles) : 0;
  return (m.tiles + groups) * m.parts < kMaxUnits && m.presplit_bytes() / 4096 < kMaxUnits &&
         m.scratch_bytes(card) <= scratch_limit(m);
}

// Ways to share out K, as (split, slices), when the tiles alone leave multiprocessors idle.
std::vector<std::pair<int, int>> cuts_of_k(const Mapping& whole, const Card& card) {
  std::vector<std::pair<int, int>> cuts = {{1, 1}};
  const bool grouped = whole.signature.grouped(), quantized = whole.signature.quantized();
  if ((grouped && !quantized && !whole.plan.swap) || whole.spec.pingpong) return cuts;
  const double room = card.multiprocessors * blocks_per_sm(whole.spec) / whole.tiles;
  const int most = std::min(room, whole.blocks / (uses_tma(whole.spec) ? 1 : 2));
  const bool clusters =
      uses_tma(whole.spec) && whole.plan.multicast == 1 && whole.signature.kind != Kind::kGroupedOuter;
  for (int split = 2; clusters && split <= std::min(most, kMaxSplit); ++split) {
    if (whole.tiles <= clusters_at_once(split, card) * blocks_per_sm(whole.spec)) cuts.emplace_back(split, 1);
  }
  if (grouped || quantized || (is_small(whole.spec) && whole.batch > 1)) return cuts;
  for (int slices = most; whole.sides == 1 && !whole.plan.stack && slices >= 2 && slices > most / 8; slices /= 2) {
    cuts.emplace_back(1, slices);
  }
  return cuts;
}

bool may_multicast(const Mapping& whole) {
  if (whole.spec.family == Family::kHopperSplit) return false;  // its limit is arithmetic
  if (is_narrowed(whole.spec)) return false;                    // one tile of a pair might be repeated alone
  return uses_tma(whole.spec) && whole.spec.consumers > 1 && !whole.signature.grouped() &&
         whole.rows > whole.spec.rows && !whole.b_stays();
}

bool may_stream(const Mapping& whole, const Card& card) {
  const double wave = card.multiprocessors * blocks_per_sm(whole.spec), last_wave = std::fmod(whole.tiles, wave);
  return uses_tma(whole.spec) && !whole.spec.pingpong && !whole.signature.has_offsets() &&
         whole.blocks >= kMaxStreamParts && last_wave > 0 && last_wave < 0.95 * wave && whole.blocks * wave < kMaxUnits;
}

bool may_swap(const KernelSpec& spec, const Signature& s) {
  if (is_small(spec)) return false;
  if (s.kind == Kind::kGrouped) return spec.family == Family::kHopper;
  if (s.kind != Kind::kGated) return s.kind == Kind::kPlain;
  return s.k > 0 && s.m <= kMaxSwappedGatedRows && 1.0 * s.batch * s.n * (s.m + 3) < kMaxUnits;
}

bool may_stack(const Mapping& whole) {
  const bool shares_b = whole.batch > 1 && whole.a_count == whole.batch && whole.b_count == 1;
  return whole.signature.kind == Kind::kPlain && shares_b && whole.rows <= kMaxStackedRows && whole.spec.rows >= 64 &&
         !is_small(whole.spec) && whole.signature.k > 0 && whole.batch * whole.rows * (whole.cols + 3) < kMaxUnits;
}

bool walks_in_bands(const Mapping& m, const Card& card) {
  return m.tiles > card.multiprocessors && !is_small(m.spec) && m.spec.family != Family::kPortableThin;
}

// Tiles that run together should form a square, so that they share as much as they can in L2.
int default_swizzle(const Mapping& m, const Card& card) {
  const double width = std::sqrt(double(card.multiprocessors) * m.spec.rows / m.spec.cols);
  if (m.col_tiles <= width || m.b_stays() || !walks_in_bands(m, card)) return 1;
  return 2048 / (m.spec.rows * m.plan.multicast);
}

// cuBLAS 13 can leave out the end of K, where it cuts a half product of few tiles into parts of whole blocks of 64.
// On an H100, torch.mm loses the last 8 of K at 51x8x15368.
bool library_may_lose_terms(const Signature& s) {
  const bool has_few_tiles = 1.0 * s.batch * s.m * s.n <= 1 << 20;
  return s.input != DType::kFloat32 && is_aligned(s.a) && is_aligned(s.b) && has_few_tiles && s.k > 1024 && s.k % 64;
}

bool library_serves(const LibraryMapping& m) {
  const Signature& s = m.signature;
  return !s.has_offsets() && !s.quantized() && s.k > 0 && std::max({s.batch, s.m, s.n, s.k}) <= kMax32BitExtent &&
         m.scratch_bytes() <= scratch_limit(m) && !library_may_lose_terms(s);
}

}  // namespace

std::vector<Candidate> candidates(const Signature& signature, const Card& card, bool every_swizzle) {
  const CardRates rates = rates_of(card);
  std::vector<Candidate> result;
  const auto consider = [&](Plan plan) {
    const Mapping mapping{signature, plan};
    if (!within_limits(mapping, card)) return;
    const double time = modelled_time(mapping, rates, fitted_costs()) * handicap(mapping);
    const int usual = plan.swizzle = default_swizzle(mapping, card);
    result.push_back({plan, time, mapping.scratch_bytes(card)});
    if (!every_swizzle || signature.grouped() || !walks_in_bands(mapping, card) || mapping.col_tiles < 2) return;
    for (const int swizzle : {1, 4, 16}) {
      plan.swizzle = swizzle;
      if (swizzle != usual) result.push_back({plan, time * 1.02, mapping.scratch_bytes(card)});
    }
  };
  const auto consider_cuts = [&](const Plan& whole) {
    const Mapping mapping{signature, whole};
    const bool writes_rows_only = architecture_of(mapping.spec.family) == Architecture::kSm80;
    if ((writes_rows_only && is_col_dense(mapping.out)) || (whole.multicast > 1 && !may_multicast(mapping))) return;
    if (mapping.sides > 1 && uses_tma(mapping.spec) && !can_gate(mapping.spec.cols)) return;
    for (const auto& [split, slices] : cuts_of_k(mapping, card)) {
      Plan cut = whole;
      cut.split = split, cut.slices = slices;
      consider(cut);
    }
    Plan streamed = whole;
    streamed.stream = 1;
    if (may_stream(mapping, card)) consider(streamed);
  };
  for (int kernel = 0; kernel < kKernelCount; ++kernel) {
    const KernelSpec& spec = kKernels[kernel];
    if (!serves(spec, signature, card)) continue;
    // A kernel for packed weights has them on one side only.
    const int first_swap = is_quantized(spec) && (spec.family != Family::kHopperFp8 || is_swapped_fp8(spec.cols));
    for (int swap = first_swap; swap <= first_swap + may_swap(spec, signature); ++swap) {
      const Plan plain{kernel, swap, 1, 1, 1, 1};
      for (int stack = 0; stack <= may_stack({signature, plain}); ++stack) {
        for (int multicast = 1; multicast <= 2; ++multicast)
          consider_cuts({kernel, swap, multicast, 1, 1, 1, 0, stack});
      }
    }
  }
  if (const LibraryMapping library{signature}; library_serves(library)) {
    result.push_back(
        {{kLibrary}, handicapped(modelled_time(library, rates, fitted_costs()), card), library.scratch_bytes()});
  }
  std::stable_sort(result.begin(), result.end(),
                   [](const Candidate& x, const Candidate& y) { return x.microseconds < y.microseconds; });
  return result;
}

}  // namespace fusedops
