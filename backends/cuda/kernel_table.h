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
    {"hopper_128x256_coop", Family::kHopper, 128, 256, 128, 4, 2, false, 2, {2.63, 0.46, 0.597, 1.16}},
    {"hopper_192x192_coop", Family::kHopper, 192, 192, 128, 4, 3, false, 1, {2.31, 0.533, 0.592, 1.06}},
    {"hopper_128x192_pingpong", Family::kHopper, 128, 192, 128, 5, 2, true, 1, {2.1, 0.315, 0.697, 0.503}},
    {"hopper_128x128_pingpong", Family::kHopper, 128, 128, 128, 6, 2, true, 2, {1.68, 0.212, 0.295, 0.244}},
    {"hopper_128x128_coop", Family::kHopper, 128, 128, 128, 6, 2, false, 2, {2.11, 0.249, 0.29, 0.445}},
    {"hopper_128x64_coop", Family::kHopper, 128, 64, 128, 8, 2, false, 2, {1.87, 0.159, 0.141, 0.233}},
    {"hopper_64x128_solo", Family::kHopper, 64, 128, 128, 4, 1, false, 1, {2.04, 0.142, 0.255, 0.184}},
    {"hopper_64x64_solo", Family::kHopper, 64, 64, 128, 6, 1, false, 2, {1.42, 0.0685, 0.146, 0.0846}},
    {"hopper_64x32_solo", Family::kHopper, 64, 32, 128, 8, 1, false, 1, {1.37, 0.0435, 0.0626, 0.0446}},
    {"hopper_64x16_solo", Family::kHopper, 64, 16, 128, 11, 1, false, 0, {1.13, 0.0626, 0.069, 0.0428}},
    {"hopper_split_128x128", Family::kHopperSplit, 128, 128, 256, 3, 2, false, 2, {2.34, 0.937, 0.287, 0.412}},
    {"hopper_split_64x64", Family::kHopperSplit, 64, 64, 256, 3, 1, false, 1, {2.32, 0.359, 0.13, 0.118}},
    {"hopper_split_64x32", Family::kHopperSplit, 64, 32, 256, 4, 1, false, 1, {1.9, 0.245, 0.132, 0.0712}},
    {"hopper_split_64x16", Family::kHopperSplit, 64, 16, 256, 5, 1, false, 0, {1.62, 0.238, 0.116, 0.0583}},
    {"portable_half_128x128", Family::kPortableHalf, 128, 128, 64, 4, 1, false, 0, {2.61, 0.731, 0.636, 1.87}},
    {"portable_half_64x64", Family::kPortableHalf, 64, 64, 128, 4, 2, false, 0, {1.84, 0.502, 0.194, 0.686}},
    {"portable_half_small_32x32", Family::kPortableHalf, 32, 32, 512, 0, 8, false, 0, {0.952, 0.606, 0.123, 0.348}},
    {"portable_half_small_16x16", Family::kPortableHalf, 16, 16, 1024, 0, 8, false, 0, {0.517, 0.621, 0.119, 0.241}},
    {"portable_float_128x64", Family::kPortableFloat, 128, 64, 128, 3, 1, false, 0, {2.49, 1.42, 0.417, 3.3}},
    {"portable_float_64x64", Family::kPortableFloat, 64, 64, 128, 4, 1, false, 0, {2.55, 0.82, 0.294, 1.03}},
    {"portable_float_small_64x64", Family::kPortableFloat, 64, 64, 64, 0, 1, false, 0, {1.42, 0.201, 0.391, 1.04}},
    {"portable_float_small_32x32", Family::kPortableFloat, 32, 32, 512, 0, 4, false, 0, {1.09, 0.746, 0.277, 0.538}},
    {"portable_float_small_16x16", Family::kPortableFloat, 16, 16, 1024, 0, 8, false, 0, {0.253, 0.347, 0.0875, 0.36}},
    // For packed weights; `depth` counts the bytes of a before any quantising.
    {"hopper_quantized_integer_128x256",
     Family::kHopperInteger,
     128,
     256,
     128,
     5,
     2,
     false,
     0,
     {1.81, 0.392, 0.962, 0.866}},
    {"hopper_quantized_integer_128x128",
     Family::kHopperInteger,
     128,
     128,
     256,
     5,
     2,
     false,
     0,
     {1.94, 0.439, 0.32, 0.52}},
    {"hopper_quantized_integer_128x64",
     Family::kHopperInteger,
     128,
     64,
     512,
     4,
     2,
     false,
     0,
     {2.09, 0.536, 0.208, 0.366}},
    {"hopper_quantized_integer_128x32",
     Family::kHopperInteger,
     128,
     32,
     512,
     6,
     2,
     false,
     0,
     {1.68, 0.371, 0.136, 0.28}},
    {"hopper_quantized_integer_64x16",
     Family::kHopperInteger,
     64,
     16,
     512,
     6,
     1,
     false,
     0,
     {1.05, 0.136, 0.111, 0.129}},
    {"hopper_quantized_fp8_128x256", Family::kHopperFp8, 128, 256, 256, 4, 2, false, 1, {2.32, 0.44, 0.69, 2.1}},
    {"hopper_quantized_fp8_128x64", Family::kHopperFp8, 128, 64, 256, 8, 2, false, 0, {1.75, 0.147, 0.25, 0.487}},
    {"hopper_quantized_fp8_64x16", Family::kHopperFp8, 64, 16, 256, 10, 1, false, 0, {0.72, 0.0615, 0.0892, 0.0875}},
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

// Whether the kernel has two spare warps that can read an unaligned left operand (hopper/copier.cuh).
constexpr bool has_copiers(const KernelSpec& spec) {
  return is_hopper(spec) && !is_quantized(spec) && spec.teams == 2 && !spec.pingpong;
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

// Whether a thread block that keeps to one column of tiles can keep its `blocks` of the right operand in shared memory.
constexpr bool right_may_stay(const KernelSpec& spec, const Plan& plan, int64_t blocks, bool one_right_matrix) {
  return !is_quantized(spec) && blocks <= spec.stages && one_right_matrix && !plan.stream &&
         plan.slices * plan.split == 1;
}

}  // namespace fusedops
