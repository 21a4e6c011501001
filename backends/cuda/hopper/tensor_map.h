// Describing tensors to the TMA unit.
#pragma once

#include <cuda.h>

#include "../job.h"

namespace fusedops::hopper {

// How a tile of an operand reaches shared memory: as slabs of swizzled 128-byte rows, side by side along the
// operand's dense axis. A gated operand's second half comes from the up matrix.
struct OperandCopy {
  CUtensorMap map;
  int slabs;  // of one matrix
  int slab_width, slab_rows;
  bool col_dense, batched;
};

// Boxes of `box_rows` rows of `box_bytes` (64 or 128) from matrices [count, outer, inner] that are dense along inner.
// `round_to_tf32` has the TMA unit round float32 values as it loads them.
Status encode_map(CUtensorMap& map, const Matrix& matrix, int64_t count, int64_t outer, int64_t inner, int box_rows,
                  int box_bytes, bool round_to_tf32 = false);

// Whether one column of tiles reads the left operand, in whole cache lines, and it is too large to stay in L2 until
// another call.
bool is_read_once(const Job& job, int tile_cols);

// For tiles of `extent` by `block_depth`, of which each of `parts` thread blocks loads its share of every slab's rows.
Status encode_operand(OperandCopy& copy, const Operand& operand, const Job& job, int extent, int block_depth,
                      int parts);

}  // namespace fusedops::hopper
