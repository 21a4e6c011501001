// Describing tensors to the TMA unit.
#pragma once

#include <cuda.h>

#include "../../common/numeric.cuh"
#include "../job.h"

namespace fusedops::hopper {

// How a tile of an operand reaches shared memory: as slabs of swizzled 128-byte rows, side by side along the
// operand's dense axis. A gated operand's second half comes from the up matrix.
struct Slabs {
  int slabs;  // of one matrix
  int slab_width, slab_rows, block_k;
  int bytes;  // that the copies bring to a stage
  bool col_dense, batched, read_once;
};

struct OperandCopy : Slabs {
  CUtensorMap map;
};

// Boxes of `box_rows` rows of `box_bytes` (64 or 128) from matrices [count, outer, inner] that are dense along inner.
// `round_to_tf32` has the TMA unit round float32 values as it loads them.
Status encode_map(CUtensorMap& map, const Matrix& matrix, int64_t count, int64_t outer, int64_t inner, int box_rows,
                  int box_bytes, bool round_to_tf32 = false);

// An operand's share of a tile.
struct OperandTile {
  int extent, block_k;
  int parts;        // thread blocks that each load their share of every slab's rows
  int64_t readers;  // tiles that read the same part of the operand
  // The TMA unit is slow to fill in rows that do not exist. They can be left stale if that harms only their own
  // results.
  bool may_be_stale;
};

// Groups are taken to be of equal size.
inline int64_t readers_of_a(const Job& job, int tile_cols) {
  return ceil_div(job.b.extent, int64_t{tile_cols} * (job.offsets && job.swapped ? job.groups : 1));
}
inline int64_t readers_of_b(const Job& job, int tile_rows) {
  return ceil_div(job.a.extent, int64_t{tile_rows} * (groups_along_rows(job) ? job.groups : 1));
}

// An unaligned operand gets no map, only its slabs.
Status encode_operand(Slabs& copy, CUtensorMap& map, const Operand& operand, const Job& job, const OperandTile& tile);

inline Status encode_operand(OperandCopy& copy, const Operand& operand, const Job& job, const OperandTile& tile) {
  return encode_operand(copy, copy.map, operand, job, tile);
}

}  // namespace fusedops::hopper
