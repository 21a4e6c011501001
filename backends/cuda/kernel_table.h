// Every GEMM kernel instance, as plain data. The planner ranks these rows and the kernels are instantiated from them.
#pragma once

#include <cstdint>
#include <iterator>

namespace fusedops {

enum class Family : int32_t {
  kHopper,         // wgmma on float16, bfloat16 or TF32 operands as they lie
  kHopperSplit,    // wgmma on float32 operands split into pairs of float16
  kPortableHalf,   // mma.sync on float16 or bfloat16
  kPortableFloat,  // mma.sync on float32 split into pairs of TF32, or on TF32
  kHopperInteger,  // wgmma on int4 or int8 weights, decoded in registers
  kHopperFp8,      // wgmma on e4m3 operands with group scales
};

// Microseconds, for the planner's cost model.
struct Costs {
  double start;        // of a launch
  double block;        // of one stage of one tile
  double last_finish;  // of the last tile's epilogue
  double finish;       // that each earlier one adds
};

struct KernelSpec {
  const char* name;  // no name is a prefix of another
  Family family;
  int rows, cols;  // of a tile
  int k_bytes;     // bytes of K that one pipeline stage holds
  int stages;      // 0: operands go from global memory straight to registers
  int consumers;   // Hopper: warpgroups that multiply. Portable: groups of warps that share out a stage's K
  bool pingpong;   // Hopper: the consumers take tiles in turn, so that one's epilogue hides behind the other's products
  int buffers;     // Hopper: staging buffers of each warp, for stores in flight
  Costs costs;
};

// clang-format off
inline constexpr KernelSpec kKernels[] = {
    {"hopper_128x256_coop", Family::kHopper, 128, 256, 128, 4, 2, false, 2, {3.58, 0.395, 0.734, 1.09}},
    {"hopper_192x192_coop", Family::kHopper, 192, 192, 128, 4, 3, false, 1, {2.66, 0.478, 0.759, 0.922}},
    {"hopper_128x192_pingpong", Family::kHopper, 128, 192, 128, 5, 2, true, 1, {2.03, 0.268, 0.746, 0.536}},
    {"hopper_128x128_pingpong", Family::kHopper, 128, 128, 128, 6, 2, true, 2, {1.96, 0.187, 0.239, 0.263}},
    {"hopper_128x128_coop", Family::kHopper, 128, 128, 128, 6, 2, false, 2, {1.98, 0.205, 0.275, 0.486}},
    {"hopper_128x64_coop", Family::kHopper, 128, 64, 128, 8, 2, false, 2, {2.02, 0.127, 0.153, 0.213}},
    {"hopper_64x128_solo", Family::kHopper, 64, 128, 128, 4, 1, false, 1, {1.71, 0.191, 0.249, 0.178}},
    {"hopper_64x64_solo", Family::kHopper, 64, 64, 128, 6, 1, false, 2, {1.18, 0.0803, 0.189, 0.0694}},
    {"hopper_64x32_solo", Family::kHopper, 64, 32, 128, 8, 1, false, 1, {1.26, 0.0296, 0.0628, 0.0427}},
    {"hopper_64x16_solo", Family::kHopper, 64, 16, 128, 11, 1, false, 0, {1.08, 0.0677, 0.0652, 0.0258}},
    {"hopper_split_128x128", Family::kHopperSplit, 128, 128, 256, 3, 2, false, 2, {2.32, 0.933, 0.33, 0.318}},
    {"hopper_split_64x64", Family::kHopperSplit, 64, 64, 256, 3, 1, false, 1, {2.16, 0.304, 0.148, 0.0811}},
    {"hopper_split_64x32", Family::kHopperSplit, 64, 32, 256, 4, 1, false, 1, {1.94, 0.189, 0.102, 0.0641}},
    {"hopper_split_64x16", Family::kHopperSplit, 64, 16, 256, 5, 1, false, 0, {1.58, 0.203, 0.109, 0.0437}},
    {"portable_half_128x128", Family::kPortableHalf, 128, 128, 64, 4, 1, false, 0, {2.62, 0.808, 0.674, 1.71}},
    {"portable_half_64x64", Family::kPortableHalf, 64, 64, 128, 4, 2, false, 0, {1.82, 0.506, 0.233, 0.778}},
    {"portable_half_small_32x32", Family::kPortableHalf, 32, 32, 512, 0, 8, false, 0, {0.816, 0.644, 0.0938, 0.292}},
    {"portable_half_small_16x16", Family::kPortableHalf, 16, 16, 1024, 0, 8, false, 0, {0.447, 0.592, 0.0942, 0.216}},
    {"portable_float_128x64", Family::kPortableFloat, 128, 64, 128, 3, 1, false, 0, {2.99, 1.26, 0.768, 2.47}},
    {"portable_float_64x64", Family::kPortableFloat, 64, 64, 128, 4, 1, false, 0, {2.62, 0.797, 0.448, 0.779}},
    {"portable_float_small_64x64", Family::kPortableFloat, 64, 64, 64, 0, 1, false, 0, {0.895, 0.148, 0.74, 0.852}},
    {"portable_float_small_32x32", Family::kPortableFloat, 32, 32, 512, 0, 4, false, 0, {1.01, 0.735, 0.335, 0.534}},
    {"portable_float_small_16x16", Family::kPortableFloat, 16, 16, 1024, 0, 8, false, 0, {0.166, 0.28, 0.0658, 0.357}},
    // For packed weights; `k_bytes` counts the bytes of a before any quantising.
    {"hopper_quantized_integer_128x256", Family::kHopperInteger, 128, 256, 128, 5, 2, false, 0, {1.42, 0.344, 1.07, 0.796}},
    {"hopper_quantized_integer_128x128", Family::kHopperInteger, 128, 128, 256, 5, 2, false, 0, {1.61, 0.392, 0.265, 0.451}},
    {"hopper_quantized_integer_128x64", Family::kHopperInteger, 128, 64, 512, 4, 2, false, 0, {1.93, 0.484, 0.176, 0.279}},
    {"hopper_quantized_integer_128x32", Family::kHopperInteger, 128, 32, 512, 6, 2, false, 0, {1.61, 0.337, 0.0972, 0.219}},
    {"hopper_quantized_integer_64x16", Family::kHopperInteger, 64, 16, 512, 6, 1, false, 0, {0.844, 0.115, 0.115, 0.112}},
    {"hopper_quantized_fp8_128x256", Family::kHopperFp8, 128, 256, 256, 4, 2, false, 1, {2.24, 0.335, 0.522, 1.97}},
    {"hopper_quantized_fp8_128x64", Family::kHopperFp8, 128, 64, 256, 8, 2, false, 0, {1.52, 0.099, 0.227, 0.463}},
    {"hopper_quantized_fp8_64x16", Family::kHopperFp8, 64, 16, 256, 10, 1, false, 0, {0.513, 0.0418, 0.0775, 0.0698}},
};
// clang-format on

inline constexpr int kKernelCount = std::size(kKernels);

constexpr bool is_quantized(const KernelSpec& spec) {
  return spec.family == Family::kHopperInteger || spec.family == Family::kHopperFp8;
}

constexpr bool is_hopper(const KernelSpec& spec) {
  return is_quantized(spec) || spec.family == Family::kHopper || spec.family == Family::kHopperSplit;
}

// Stream-K joins a tile's parts one after another, so more than this many gain nothing.
constexpr int kMaxStreamParts = 4;

// A gated Hopper tile is two halves of whole slabs.
constexpr bool can_gate(int tile_cols) { return tile_cols % 128 == 0; }

// How many thread blocks share a multiprocessor. Two let a kernel start while the one before it drains.
constexpr int blocks_per_sm(const KernelSpec& spec) {
  if (is_hopper(spec)) return spec.consumers == 1 ? 2 : 1;
  return spec.family == Family::kPortableFloat && spec.rows > 64 ? 1 : 2;
}

// Whether the kernel has two spare warps that can read an unaligned A operand (hopper/copier.cuh).
constexpr bool has_copiers(const KernelSpec& spec) {
  return is_hopper(spec) && !is_quantized(spec) && spec.consumers == 2 && !spec.pingpong;
}

struct Card {
  int capability;  // 90 for Hopper
  int multiprocessors;
};

// A kernel, and how to lay a problem out on it.
struct Plan {
  int kernel;     // index into kKernels
  int swap;       // 1: compute the transposed product, so that b lies along the tile's rows
  int multicast;  // 2: a cluster of two tiles, one above the other, shares its loads of B
  int split;      // thread blocks of a cluster that share out a tile's K and join through shared memory
  int slices;     // parts of K whose float32 accumulators go through scratch memory to a second kernel
  int swizzle;    // height, in clusters, of the bands that the tiles are walked in
  int stream;     // 1: the K of the tiles that would leave the last wave part empty is shared out evenly (stream-K)
};

// Whether a thread block that keeps to one column of tiles can keep its `blocks` of B in shared memory.
constexpr bool b_may_stay(const KernelSpec& spec, const Plan& plan, int64_t blocks, bool one_b_matrix) {
  return !is_quantized(spec) && blocks <= spec.stages && one_b_matrix && !plan.stream && plan.slices * plan.split == 1;
}

}  // namespace fusedops
