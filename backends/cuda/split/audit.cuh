// Decides, at the end of a tile, which elements the split products can vouch for. Each verdict depends on the element's
// own row and column alone.
#pragma once

#include "repair.cuh"

namespace fusedops::split {

// The share of an element's mass that lossy blocks may cost it.
constexpr float kLossBudget = 0x1p-19f;
// Lines under this size cannot overflow the accumulators, headroom and all.
constexpr float kSafeSize = 0x1p24f;

// What a line's blocks have held so far.
struct LineHistory {
  // The greatest of the blocks' sizes: a column's norm, or half of a bound on a row's values. It is exactly 1 for a
  // block that holds a lone 1, and seldom otherwise.
  float size = 0.0f;
  float loss = 0.0f;  // the sum of the lossy blocks' units
  float last_unit;
  StrandMask nonzero = 0;

  __device__ __forceinline__ void add_nonzero(int block, float block_size) {
    size = fmaxf(size, block_size);
    nonzero |= 1u << (block & kStrands - 1);
  }

  __device__ StrandMask mask() const { return size < INFINITY ? nonzero : 0; }
  // The first block in which the line may select, or -1.
  __device__ int selection() const { return size == 1.0f & __popc(nonzero) == 1 ? __ffs(nonzero) - 1 : -1; }
  __device__ bool needs_audit() const { return loss > 0.0f | size >= kSafeSize | selection() >= 0; }
};

// What a thread keeps in local memory, for the few elements that the first check leaves in doubt.
template <int kCols>
class Trail {
 public:
  static constexpr int kMostTops = 256;

  // After how many blocks the sums are kept; 0 where K is too short to repay that.
  static __device__ int midway(int blocks) { return blocks < 16 ? 0 : blocks / 2; }

  // Only each sum's top byte, which is at least a quarter of it, since the tensor cores idle during these stores.
  __device__ __forceinline__ void keep_midway(const float (&acc)[kCols / 2]) {
    const auto pair = [&](int i) { return __byte_perm(__float_as_uint(acc[i]), __float_as_uint(acc[i + 1]), 0x73); };
#pragma unroll
    for (int i = 0; i < kCols / 2; i += 4) midway_bytes_[i / 4] = __byte_perm(pair(i), pair(i + 2), 0x5410);
  }
  __device__ __forceinline__ float midway_sum(int i) const {
    return __uint_as_float(midway_bytes_[i / 4] >> i % 4 * 8 << 24);
  }

  // The exponent of each block's largest value in the thread's two rows. The four lanes that share the rows each keep
  // every fourth block's.
  __device__ __forceinline__ void keep_tops(int block, uint32_t upper_halves) {
    if (block % 4u == threadIdx.x % 4) tops_[block / 4u % (kMostTops / 4)] = upper_halves;
  }
  __device__ __forceinline__ uint32_t top(int block, int row) const {
    return tops_[block / 4u] << (row ? 0 : 16) & 0x7f800000;
  }

 private:
  uint32_t midway_bytes_[kCols / 8];
  uint32_t tops_[kMostTops / 4];
};

template <int kCols>
class Audit {
  static constexpr int kCount = kCols / 2;

  // An element's losses are in budget if its mass is at least row.loss * col.norm + row.norm * col.loss.
  struct alignas(16) Bounds {
    float norm, loss, last_unit;
    StrandMask mask;

    static __device__ Bounds of(const LineHistory& line, float norm, Side side) {
      return {norm, line.loss * (side.loss / kLossBudget * kHeadroom), line.last_unit, line.mask()};
    }
  };
  static_assert(kCols * sizeof(Bounds) <= kScratchBytes);

 public:
  // `acc` and `last`, the last block's product, are scaled by the headroom. `rows` are the thread's two, and `col` is
  // column thread() % kCols, whose norm was at most `col_norm` wherever a row was lossy. Leaves the true results in
  // `acc`, and returns whether it has used the scratch memory.
  static __device__ __forceinline__ bool run(const Region<kCols>& region, const LineHistory (&rows)[2],
                                             const Trail<kCols>& trail, const LineHistory& col, float col_norm,
                                             const float (&last)[kCount], float (&acc)[kCount]) {
    const bool audits = region.any(rows[0].needs_audit() | rows[1].needs_audit() | col.needs_audit());
    Bounds* cols = static_cast<Bounds*>(region.scratch[0]);
    uint64_t doubtful = 0;
    if (audits) {
      if (region.thread() < kCols) cols[region.thread()] = Bounds::of(col, col_norm, kCol);
      region.meet();
      // A result is a lower bound on its mass. So is any share of it, and several seldom cancel at once.
      doubtful = find_doubtful(rows, cols, acc, [&](int i, float unit) { return last[i] * unit; });
      if (rarely(__any_sync(kWholeWarp, doubtful != 0 & trail.midway(region.tile.blocks) > 0))) {
        doubtful &= find_doubtful(rows, cols, acc, [&](int i, float) { return trail.midway_sum(i); });
      }
      if (rarely(__any_sync(kWholeWarp, doubtful != 0 & region.tile.blocks <= trail.kMostTops))) {
        doubtful &= find_doubtful_by_blocks(region, rows, trail, acc);
      }
    }
#pragma unroll
    for (float& sum : acc) sum *= 1 / (kHeadroom * kHeadroom);
    const bool may_select = max(max(rows[0].selection(), rows[1].selection()), col.selection()) >= 0;
    if (rarely(audits && region.any(doubtful != 0 | may_select))) {
      if (rarely(region.any(may_select))) gather(region, rows, col, acc, doubtful);
      Repair<kCols>::run(region, doubtful, {rows[0].mask(), rows[1].mask()}, [&](int i) { return cols[i].mask; }, acc);
    }
    return audits;
  }

 private:
  // A bit for each of the thread's accumulators that is not finite, or whose mass is not known to reach `needed(i)`.
  template <typename Mass, typename Needed>
  static __device__ __forceinline__ uint64_t fall_short(const float (&acc)[kCount], Mass mass, Needed needed) {
    uint32_t bits[2][4] = {};  // in several words, so that they need not be set one after another
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!(mass(i) >= needed(i) & fabsf(acc[i]) < INFINITY)) bits[i / 32][i % 4] |= 1u << i % 32;
    }
    const auto word = [&](int i) { return uint64_t{bits[i][0] | bits[i][1] | bits[i][2] | bits[i][3]}; };
    return word(1) << 32 | word(0);
  }

  // `share(i, unit)` is a part of accumulator i; `unit` is that of the last block's product.
  template <typename Share>
  static __device__ __forceinline__ uint64_t find_doubtful(const LineHistory (&rows)[2], const Bounds* cols,
                                                           const float (&acc)[kCount], Share share) {
    const auto row = [&](int i) { return Bounds::of(rows[i / 2 % 2], rows[i / 2 % 2].size * (2 * kBlockK), kRow); };
    const auto col = [&](int i) { return cols[Region<kCols>::col_of(i)]; };
    return fall_short(
        acc, [&](int i) { return fmaxf(fabsf(acc[i]), fabsf(share(i, row(i).last_unit * col(i).last_unit))); },
        [&](int i) { return fmaf(row(i).loss, col(i).norm, row(i).norm * col(i).loss); });
  }

  // The same bound summed block by block, which is far less where a row's large blocks seldom meet a column's. The sum
  // is itself a product, with two terms for each block, and bfloat16 holds its factors exactly.
  static __device__ __forceinline__ uint64_t find_doubtful_by_blocks(const Region<kCols>& region,
                                                                     const LineHistory (&rows)[2],
                                                                     const Trail<kCols>& trail,
                                                                     const float (&acc)[kCount]) {
    constexpr float kFactor = kHeadroom / kLossBudget;
    float needed[kCount / 4][4] = {};
#pragma unroll 1
    for (int first = 0; first < region.tile.blocks; first += 8) {
      uint32_t a[4], b[2][kCols / 8];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int own = first + 4 * half + threadIdx.x % 4, block = min(own, region.tile.blocks - 1);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const uint32_t top = trail.top(block, r);
          const float loss = rows[r].loss > 0.0f ? Scale::of(top).unit() * (kRow.loss * kFactor) : 0.0f;
          const float norm = __uint_as_float(top) * (2 * kBlockK * kCol.loss * kFactor);
          a[2 * half + r] = own == block ? pack<__nv_bfloat16>(loss, norm) : 0;
        }
        const ColumnNote* notes = region.notes(block) + threadIdx.x % 32 / 4;
#pragma unroll
        for (int j = 0; j < kCols / 8; ++j) {
          const ColumnNote note = notes[8 * j];
          b[half][j] = pack<__nv_bfloat16>(note.sparse() ? 0.0f : note.norm(), note.lossy() ? note.unit() : 0.0f);
        }
      }
#pragma unroll
      for (int j = 0; j < kCols / 8; ++j) mma<__nv_bfloat16>(needed[j], a, b[0][j], b[1][j]);
    }
    return fall_short(
        acc, [&](int i) { return rows[i / 2 % 2].loss < INFINITY ? fabsf(acc[i]) : NAN; },
        [&](int i) { return needed[i / 4][i % 4]; });
  }

  static constexpr int kNoSelection = -1, kAbsent = -2;

  // The one k at which the line is not zero, if there is just one. Only the strand that starts at `block` can hold any.
  static __device__ __forceinline__ int find_selection(const Line& line, int block, int64_t k) {
    if (!line.exists) return kAbsent;
    int nonzeros = 0, selected = 0;
#pragma unroll 1
    for (int64_t first = block * kBlockK; first >= 0 && first < k && nonzeros < 2; first += kStrands * kBlockK) {
#pragma unroll 16
      for (int i = 0; i < kBlockK; ++i) {
        if (line.load(first + i, first + i < k) != 0.0f) ++nonzeros, selected = first + i;
      }
    }
    return nonzeros == 1 ? selected : kNoSelection;
  }

  // Two parts hold 23 of a value's 24 bits, so what a selection picks is read again. A finite result shows that the
  // zeros have met no infinity.
  static __device__ __forceinline__ void gather(const Region<kCols>& region, const LineHistory (&rows)[2],
                                                const LineHistory& col, float (&acc)[kCount], uint64_t& doubtful) {
    const int thread = region.thread();
    const Line lines[2] = {region.row(region.row_of(0)), region.row(region.row_of(2))};
    const int own = find_selection(region.row(region.row_of(thread % 2 * 2)),
                                   thread % 2 ? rows[1].selection() : rows[0].selection(), region.k());
    const int of_row[2] = {__shfl_sync(kWholeWarp, own, 0, 4), __shfl_sync(kWholeWarp, own, 1, 4)};
    int* of_col = static_cast<int*>(region.scratch[1]);
    if (thread < kCols) of_col[thread] = find_selection(region.col(thread), col.selection(), region.k());
    region.meet();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int by_row = of_row[i / 2 % 2], by_col = of_col[region.col_of(i)], k = max(by_row, by_col);
      const bool picked = k >= 0 & min(by_row, by_col) != kAbsent & fabsf(acc[i]) < INFINITY;
      const float product = lines[i / 2 % 2].load(k, picked) * region.col(region.col_of(i)).load(k, picked);
      if (picked) acc[i] = product, doubtful &= ~(uint64_t{1} << i);
    }
  }
};

}  // namespace fusedops::split
