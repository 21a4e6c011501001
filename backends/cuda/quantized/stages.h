// How much of K a stage of the quantised kernels holds. Planning and launching both read it here.
#pragma once

namespace fusedops {

constexpr int kFp8BlockK = 128;  // also the size of a's groups

// A tile too narrow for a strip of an fp8 weight has the weight along its rows.
constexpr bool is_swapped_fp8(int tile_cols) { return tile_cols < 128; }

// Eight-bit codes fill a stage at half the K, but a stage is at least one slab of a.
constexpr int integer_block_k(int int4_block_k, int bits) {
  return bits == 4 || int4_block_k == 64 ? int4_block_k : int4_block_k / 2;
}

}  // namespace fusedops
