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
  double b_reads;                  // factor on B's bytes
  double long_rows;                // extra traffic where a stage takes one cache line of each row
  double unaligned_write;          // factor on the bytes written
  double write_off_sectors;        // the same, for aligned rows that do not start on 32 bytes
  double store_bursts;             // the share of the writes beyond L2's reach that stalls a lone thread block
  double parted_write;      // extra for a result beyond L2's reach whose sectors are written in two parts, long apart
  double rereads;           // the share of an operand beyond that reach that a later tile reads again
  double straddle_rereads;  // the share of a group's matrix that a small kernel's second tile reads again
  // From L2 to the stages
  double l2_gb_s;                  // into each multiprocessor, when all load
  double latency;                  // of a load, which the stages share
  double off_lines;                // extra traffic of rows that do not start on cache lines
  double off_sectors;              // and further, on 32 bytes
  double short_rows;               // and of those that end within their first lines
  double col_dense_off_lines;      // factor on those three, where columns are dense
  double unaligned_ns;             // extra for each byte of an unaligned operand
  double blocking_load;            // the wait for each stage of one whose rows do not start on four bytes
  double missing_row_ns;           // for TMA to fill in a row past the operand's edge
  double crowding_ns;              // for each request for a line of a small operand
  double crowding_off_sectors_ns;  // the same, where its rows do not start on 32 bytes
  // Arithmetic
  double empty_k;    // the share of its time that a last stage's empty part still takes
  double tile;       // to start each tile
  double warp_ns;    // of the multiprocessor's own time, for each warp of each tile
  double ramp;       // by which the last multiprocessor starts after the first
  double last_wave;  // the share of its time that a wave's empty part still takes
  double repair_ns;  // for each element that a split kernel computes again
  // Epilogue: factors on KernelCosts::epilogue_ns
  double last_tile, beside_another;   // with nothing to hide behind; with another thread block's products
  double own_epilogue;                // as a wait of its own thread block
  double wide_pingpong;               // where its accumulators leave a consumer few registers
  double tile_columns, edge_columns;  // that its fixed part is worth; that the edge of an unaligned row is
  double float32_out, nonlinear;      // for such a result; for an activation with an exponential
  double unaligned_store, transposed_store = 1, rolled_loop;
  double scattered_store;  // further, where that loop stores unaligned columns
  // Clusters, and sharing out K
  double multicast_traffic;              // factor on B's
  double multicast_stall;                // by which each tile waits for its twin
  double cluster_ramp;                   // to place clusters on every multiprocessor
  double full_clusters;                  // the share that they add to the time where they take every place
  double cluster_start, cluster_piece;   // for each of a cluster's blocks; for each 64 columns that they join
  double fixup_start, fixup_gb_s;        // stream-K's
  double pass_start, slice, slice_gb_s;  // of a further launch; for each slice that it joins; at which it does
  double scattered_join;                 // factor on the bytes that it writes, where it transposes
  // Passes before the product
  double repack_gb_s, transpose_gb_s, presplit_gb_s, narrow_gb_s, quantize_gb_s;
  // Groups
  double group_ns;             // to list the tiles of each
  double lookup, thin_lookup;  // for a thread block of a small or thin kernel to find its own instead
  double lookup_ns;            // and further for each group
  double straddle;             // tiles that uneven groups add to a small kernel's busiest thread block
  // Powers of the norm that combines two times which overlap in part: 1 adds them, and infinity takes the greater.
  double math_with_feed, edge_with_stage, work_with_waiting, cores_with_memory;
};

// Of the library's kernels for one precision.
struct LibraryCosts {
  double start;
  double share;                 // of CardRates' rate
  double tile_side, tile_k;     // smaller extents take as long as these
  double unaligned, off_lines;  // factors on the arithmetic, for rows that start off 16 bytes, and off cache lines
  double transposed;            // and for each operand that is not dense along K
  double last_wave;             // the share of the card's tiles by which its work is rounded up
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
