// How much of K a stage of the quantised kernels holds. Planning and launching both read it here.
#pragma once

namespace fusedops {

constexpr int kFp8Depth = 128;  // also the size of a's groups

// A tile too narrow for a strip of an fp8 weight has the weight along its rows.
constexpr bool is_swapped_fp8(int tile_cols) { return tile_cols < 128; }

// Eight-bit codes fill a stage at half the depth, but a stage is at least one slab of a.
constexpr int integer_stage_depth(int int4_depth, int bits) {
  return bits == 4 || int4_depth == 64 ? int4_depth : int4_depth / 2;
}

}  // namespace fusedops
