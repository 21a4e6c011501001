// The cost model's constants. Their values, an H100's, are in costs.inc. Times are microseconds.
#pragma once

#include <vector>

#include "cards.h"

namespace fusedops {

// Of the kernels whose names start with `prefix`. The longest prefix holds.
struct KernelCosts {
  const char* prefix;
  double CardRates::* unit;  // the card's rate that bounds their arithmetic
  double share;              // of that rate, which a large tile's mainloop reaches
  double operand_gb_s;       // at which a multiprocessor takes operands from its stages to its arithmetic
  double start;              // of a launch, until the first operands have come
  double stage;              // the least between two stages of a thread block
  double epilogue_ns;        // for each element of a tile
};

// Of all the kernels of one Architecture.
struct ArchitectureCosts {
  // Memory
  double read_share, write_share;  // of the card's copy rate
  double unaligned_write;          // factor on the bytes written
  double stream_rereads;           // the share of an operand beyond L2's reach that stream-K reads again
  // From L2 to the stages
  double sm_gb_s, l2_gb_s;  // into one multiprocessor; into all
  double latency;           // of a load, which the stages share
  double off_lines;         // extra traffic of rows that do not start on cache lines
  double short_rows;        // extra traffic of rows that end within a line
  double unaligned_ns;      // extra for each byte of an unaligned operand
  double crowding_ns;       // for each thread block that loads the same line
  double a_traffic;         // extra for A
  // Arithmetic
  double transposed_float32;  // factor for such an A, which a thread gathers element by element
  double clock_loss;          // when every multiprocessor works
  double empty_k;             // the share of its time that a last stage's empty part still takes
  double tile;                // to start each tile
  double warp_ns;             // of the multiprocessor's own time, for each warp of each tile
  double second_block;        // to start, where multiprocessors get more than one
  double ramp;                // by which the last multiprocessor starts after the first
  double last_wave;           // the share of its time that a wave's empty part still takes
  // Epilogue: factors on KernelCosts::epilogue_ns
  double last_tile, beside_another;  // with nothing to hide behind; with another thread block's products
  double pingpong;                   // with the other consumer's products
  double tile_columns;               // that its fixed part is worth
  double float32_out, nonlinear;     // for such a result; for an activation with an exponential
  double unaligned_store, transposed_store = 1, rolled_loop;
  double scattered_store;  // further, where that loop stores unaligned columns
  // Sharing out K
  double multicast_stall;                // factor on the arithmetic of two thread blocks that wait for each other
  double multicast_traffic;              // factor on B's
  double cluster_ramp;                   // to place clusters on every multiprocessor
  double cluster_start, cluster_gb_s;    // for each of a cluster's blocks; at which they join
  double fixup_start, fixup_gb_s;        // stream-K's
  double pass_start, slice, slice_gb_s;  // of a further launch; for each slice that it joins; at which it does
  // Passes before the product
  double repack_gb_s, transpose_gb_s, presplit_gb_s, narrow_gb_s, quantize_gb_s;
  double transposed_row_bytes;  // that a transposed copy's row costs on top of its own
  double group_ns;              // to list the tiles of each group
  // Powers of the norm that combines two times which overlap in part: 1 adds them, and infinity takes the greater.
  double math_with_feed, work_with_waiting, cores_with_memory;
};

// Of the library's kernels for one precision.
struct LibraryCosts {
  double start;
  double share;                 // of CardRates' rate
  double tile_side, tile_k;     // smaller extents take as long as these
  double unaligned;             // factor on the arithmetic
  double read_share;            // of the card's copy rate
  double serial_k;              // times the square root of K, which it shares out only in part
  double matrix_ns, vector_ns;  // for each matrix of a batch; for each element of a matrix-vector product's result
};

struct Costs {
  std::vector<KernelCosts> kernels;
  ArchitectureCosts sm80, sm90a;
  LibraryCosts library_half, library_tf32, library_float32;
  double library_pass_start, library_pass_share;  // of our pass after the library's product
};

}  // namespace fusedops
