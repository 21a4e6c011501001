// Every GEMM kernel instance, as plain data. The planner ranks these rows and the kernels are instantiated from them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>

namespace fusedops {

enum class Family : int32_t {
  kHopper,          // wgmma on float16, bfloat16 or TF32 operands as they lie
  kHopperNarrowed,  // wgmma on float16 copies of TF32 operands
  kHopperSplit,     // wgmma on float32 operands split into pairs of float16
  kPortableHalf,    // mma.sync on float16 or bfloat16
  kPortableTf32,    // mma.sync on TF32
  kPortableSplit,   // mma.sync on float32 operands split into pairs of float16
  kPortableFloat,   // float32 multiply-adds
  kSmallHalf,       // mma.sync, in a kernel that is as short as can be
  kSmallTf32,       // likewise
  kSmallFloat,      // float32 multiply-adds, likewise
  kPortableThin,    // multiply-adds on any dtype, by a few threads for each output element
  kHopperInteger,   // wgmma on int4 or int8 weights, decoded in registers
  kSmallInteger,    // mma.sync on the same, for a few rows
  kHopperFp8,       // wgmma on e4m3 operands with group scales
};

// The instructions that a kernel is written in. Its value is the compute capability that introduced them.
enum class Architecture : int32_t {
  kSm80 = 80,   // mma.sync and cp.async, which every later card has too
  kSm90a = 90,  // wgmma, TMA and clusters, on Hopper alone
};

constexpr Architecture architecture_of(Family family) {
  switch (family) {
    case Family::kHopper:
    case Family::kHopperNarrowed:
    case Family::kHopperSplit:
    case Family::kHopperInteger:
    case Family::kSmallInteger:  // only for want of kernels for more rows on other cards
    case Family::kHopperFp8:
      return Architecture::kSm90a;
    default:
      return Architecture::kSm80;
  }
}

struct KernelSpec {
  const char* name;  // no name is a prefix of another
  Family family;
  int rows, cols;  // of a tile
  int k_bytes;     // bytes of K that one pipeline stage holds
  int stages;
  int consumers;  // Hopper: warpgroups that multiply. Portable: groups of threads that share out a stage's K
  bool pingpong;  // Hopper: the consumers take tiles in turn, so that one's epilogue hides behind the other's products
  int buffers;    // Hopper: staging buffers of each warp, for stores in flight. Portable: warps of a block
};

// clang-format off
inline constexpr KernelSpec kKernels[] = {
#include "hopper/instances.inc"
#include "split/instances.inc"
#include "portable/instances.inc"
#include "quantized/instances.inc"
};
// clang-format on

inline constexpr int kKernelCount = std::size(kKernels);

constexpr bool is_quantized(const KernelSpec& spec) {
  return spec.family == Family::kHopperInteger || spec.family == Family::kSmallInteger ||
         spec.family == Family::kHopperFp8;
}

// Such a kernel reads B as a pass of its own has split it.
constexpr bool is_split(const KernelSpec& spec) {
  return spec.family == Family::kHopperSplit || spec.family == Family::kPortableSplit;
}

// Such a kernel reads both operands as a pass of their own has converted them.
constexpr bool is_narrowed(const KernelSpec& spec) { return spec.family == Family::kHopperNarrowed; }

// In such a kernel each warp takes a share of K through stages of its own. It takes no gated products.
constexpr bool is_small(const KernelSpec& spec) {
  return spec.family == Family::kSmallHalf || spec.family == Family::kSmallTf32 || spec.family == Family::kSmallFloat ||
         spec.family == Family::kSmallInteger;
}

// A small kernel loads an operand of up to this size through L1, since thread blocks would else queue in L2 for its few
// lines. Larger ones stream faster without.
constexpr int kMaxBytesViaL1 = 64 << 10;

// Whether a thread block finds its groups from the offsets (portable/group_cursor.cuh), with no pass before it. The
// other small kernels take no groups, since they would seldom win.
constexpr bool finds_groups(const KernelSpec& spec) {
  return spec.family == Family::kPortableThin ||
         (is_small(spec) && !is_quantized(spec) && (spec.rows == 16 || spec.buffers == 1));
}

// How many tiles a thread block of a small kernel takes side by side in a grouped product.
constexpr int teams_of(const KernelSpec& spec) { return std::max(4 / spec.buffers, 1); }

// Such a kernel is persistent, needs aligned operands and may run in clusters.
constexpr bool uses_tma(const KernelSpec& spec) {
  return architecture_of(spec.family) >= Architecture::kSm90a && !is_small(spec);
}

// Of a grid's second and third axes.
constexpr int64_t kMaxGridSide = 65535;

// Stream-K joins a tile's parts one after another, so more than this many gain nothing.
constexpr int kMaxStreamParts = 4;

// A gated Hopper tile is two halves of whole slabs.
constexpr bool can_gate(int tile_cols) { return tile_cols % 128 == 0; }

// How many thread blocks share a multiprocessor. Two let a kernel start while the one before it drains.
constexpr int blocks_per_sm(const KernelSpec& spec) {
  if (uses_tma(spec)) return spec.consumers == 1 ? 2 : 1;
  if (spec.family == Family::kPortableThin) return 4;
  if (spec.family == Family::kSmallInteger) return 16 / spec.buffers;
  // As many as an H100's registers and shared memory allow.
  const int sums_per_thread = spec.rows * spec.cols * spec.consumers / (32 * spec.buffers);
  const bool sums_twice = spec.family == Family::kPortableFloat || spec.family == Family::kSmallFloat ||
                          is_split(spec);  // each block of K by itself
  const int registers = sums_per_thread > 64 ? 255 : sums_twice && sums_per_thread > 16 ? 168 : 128;
  const int kilobytes = spec.stages * (spec.rows + spec.cols) * spec.k_bytes / 1024 + 1;
  return std::min(65536 / (32 * spec.buffers * registers), 228 / kilobytes);
}

// The largest portable tiles are for operands that are read often, and so repay a repacking pass.
constexpr bool reads_unaligned(const KernelSpec& spec) { return !uses_tma(spec) && spec.rows * spec.cols < 128 * 128; }

// Whether the kernel has two spare warps that can read an unaligned A operand (hopper/copier.cuh).
constexpr bool has_copiers(const KernelSpec& spec) {
  return uses_tma(spec) && !is_quantized(spec) && !is_narrowed(spec) && spec.consumers == 2 && !spec.pingpong;
}

struct Card {
  int capability;  // 90 for Hopper
  int multiprocessors;
};

// In place of a kernel: the vendor's product, then one pass for the epilogue (common/library_plan.h).
constexpr int kLibrary = -1;

// A kernel, and how to lay a problem out on it.
struct Plan {
  int kernel;     // index into kKernels, or kLibrary
  int swap;       // 1: compute the transposed product, so that b lies along the tile's rows
  int multicast;  // 2: a cluster of two tiles, one above the other, shares its loads of B
  int split;      // thread blocks of a cluster that share out a tile's K and join through shared memory
  int slices;     // parts of K whose float32 accumulators go through scratch memory to a second kernel
  int swizzle;    // height, in clusters, of the bands that the tiles are walked in
  int stream;     // 1: the K of the tiles that would leave the last wave part empty is shared out evenly (stream-K)
  int stack;      // 1: a batch that shares B is copied into one tall A, and a second kernel deals the result out again
};

// Whether a thread block that keeps to one column of tiles can keep its `blocks` of B in shared memory.
constexpr bool b_may_stay(const KernelSpec& spec, const Plan& plan, int64_t blocks, bool one_b_matrix) {
  return !is_quantized(spec) && !is_narrowed(spec) && blocks <= spec.stages && one_b_matrix && !plan.stream &&
         plan.slices * plan.split == 1;
}

}  // namespace fusedops
