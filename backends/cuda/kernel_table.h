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
  int depth;       // bytes of K that one pipeline stage holds
  int stages;      // 0: operands go from global memory straight to registers
  int teams;       // Hopper: warpgroups that multiply. Portable: groups of warps that share out a stage's K
  bool pingpong;   // Hopper: the teams take tiles in turn, so that one's epilogue hides behind the other's products
  int buffers;     // Hopper: staging buffers of each warp, for stores in flight
  Costs costs;
};

inline constexpr KernelSpec kKernels[] = {
    {"hopper_128x256_coop", Family::kHopper, 128, 256, 128, 4, 2, false, 2, {5.12, 0.343, 0.823, 2.2}},
    {"hopper_192x192_coop", Family::kHopper, 192, 192, 128, 4, 3, false, 1, {4.64, 0.489, 0.668, 1.8}},
    {"hopper_128x192_pingpong", Family::kHopper, 128, 192, 128, 5, 2, true, 1, {3.74, 0.268, 0.327, 0.741}},
    {"hopper_128x128_pingpong", Family::kHopper, 128, 128, 128, 6, 2, true, 2, {2.27, 0.219, 0.17, 0.333}},
    {"hopper_128x128_coop", Family::kHopper, 128, 128, 128, 6, 2, false, 2, {2.89, 0.276, 0.321, 0.75}},
    {"hopper_128x64_coop", Family::kHopper, 128, 64, 128, 8, 2, false, 2, {2.43, 0.199, 0.122, 0.365}},
    {"hopper_64x128_solo", Family::kHopper, 64, 128, 128, 4, 1, false, 1, {1.7, 0.203, 0.0357, 0.365}},
    {"hopper_64x64_solo", Family::kHopper, 64, 64, 128, 6, 1, false, 2, {1.9, 0.114, 0.0246, 0.157}},
    {"hopper_64x32_solo", Family::kHopper, 64, 32, 128, 8, 1, false, 1, {1.76, 0.074, 0.0701, 0.0825}},
    {"hopper_64x16_solo", Family::kHopper, 64, 16, 128, 11, 1, false, 0, {1.43, 0.0549, 0.0703, 0.069}},
    {"hopper_split_128x128", Family::kHopperSplit, 128, 128, 256, 3, 2, false, 2, {4.08, 0.946, 0.218, 0.59}},
    {"hopper_split_64x64", Family::kHopperSplit, 64, 64, 256, 3, 1, false, 1, {2.51, 0.39, 0.112, 0.244}},
    {"hopper_split_64x32", Family::kHopperSplit, 64, 32, 256, 4, 1, false, 1, {2.45, 0.287, 0.218, 0.162}},
    {"hopper_split_64x16", Family::kHopperSplit, 64, 16, 256, 5, 1, false, 0, {1.88, 0.267, 0.273, 0.15}},
    {"portable_half_128x128", Family::kPortableHalf, 128, 128, 64, 4, 1, false, 0, {1.34, 0.6, 0.794, 2.5}},
    {"portable_half_64x64", Family::kPortableHalf, 64, 64, 128, 4, 2, false, 0, {1.66, 0.382, 0.298, 1.61}},
    {"portable_half_small_32x32", Family::kPortableHalf, 32, 32, 512, 0, 8, false, 0, {1.1, 0.424, 0.258, 0.804}},
    {"portable_half_small_16x16", Family::kPortableHalf, 16, 16, 1024, 0, 8, false, 0, {0.818, 0.384, 0.243, 0.389}},
    {"portable_float_128x64", Family::kPortableFloat, 128, 64, 128, 3, 1, false, 0, {3.54, 1.15, 0.416, 7.1}},
    {"portable_float_64x64", Family::kPortableFloat, 64, 64, 128, 4, 1, false, 0, {1.95, 0.758, 0.303, 2.81}},
    {"portable_float_small_64x64", Family::kPortableFloat, 64, 64, 64, 0, 1, false, 0, {1.49, 0.276, 0.309, 2.61}},
    {"portable_float_small_32x32", Family::kPortableFloat, 32, 32, 512, 0, 4, false, 0, {0.882, 0.534, 0.294, 2}},
    {"portable_float_small_16x16", Family::kPortableFloat, 16, 16, 1024, 0, 8, false, 0, {0.606, 0.371, 0.266, 0.923}},
    // For packed weights; `depth` counts the bytes of a before any quantising.
    {"hopper_quantized_integer_128x256", Family::kHopperInteger, 128, 256, 128, 5, 2, false, 0},
    {"hopper_quantized_integer_128x128", Family::kHopperInteger, 128, 128, 256, 5, 2, false, 0},
    {"hopper_quantized_integer_128x64", Family::kHopperInteger, 128, 64, 512, 4, 2, false, 0},
    {"hopper_quantized_integer_128x32", Family::kHopperInteger, 128, 32, 512, 6, 2, false, 0},
    {"hopper_quantized_integer_64x16", Family::kHopperInteger, 64, 16, 512, 6, 1, false, 0},
    {"hopper_quantized_fp8_128x256", Family::kHopperFp8, 128, 256, 256, 4, 2, false, 1},
    {"hopper_quantized_fp8_128x64", Family::kHopperFp8, 128, 64, 256, 8, 2, false, 0},
    {"hopper_quantized_fp8_64x16", Family::kHopperFp8, 64, 16, 256, 10, 1, false, 0},
};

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
constexpr int residents(const KernelSpec& spec) {
  if (is_hopper(spec)) return spec.teams == 1 ? 2 : 1;
  return spec.family == Family::kPortableFloat && spec.rows > 64 ? 1 : 2;
}

struct Card {
  int capability;  // 90 for Hopper
  int multiprocessors;
};

// A kernel, and how to lay a problem out on it.
struct Plan {
  int kernel;     // index into kKernels
  int swap;       // 1: compute the transposed product, so that b lies along the tile's rows
  int multicast;  // 2: a cluster of two tiles, one above the other, shares its loads of the right operand
  int split;      // thread blocks of a cluster that share out a tile's K and join through shared memory
  int slices;     // parts of K whose float32 sums go through scratch memory to a second kernel
  int swizzle;    // height, in clusters, of the bands that the tiles are walked in
  int stream;     // 1: the K of the tiles that would leave the last wave part empty is shared out evenly (stream-K)
};

}  // namespace fusedops
