// How the activation-backward kernel divides its work. It depends on no property of the device, so neither do the sums.
//
// A thread keeps to one slot of columns, so its sums stay in registers. Of the two summed axes, batches and rows, it
// holds one fixed and walks along the other. The threads of a block that share a slot are its lanes. A pack spans
// several columns where rows are dense, and several rows of one column where columns are.
#pragma once

#include <algorithm>

#include "backward_abi.h"
#include "divisor.cuh"
#include "pack.cuh"

namespace fusedops::backward {

constexpr int kThreads = 256;

// Packs that a thread has in flight: one round of its walk.
__host__ __device__ constexpr int depth_for(int width) { return width == 1 ? 8 : 2; }

// A matrix, with its strides from one pack to the next along each of the plan's axes.
struct Operand {
  void* data;
  int64_t slot_stride, fixed_stride, walk_stride;
};

struct Plan {
  bool rows_dense;
  bool grad_repeats;  // along the dense axis
  int32_t width;
  Operand grad, saved, dz;
  int64_t all_slots, all_fixed, all_walked;  // the axes' lengths, in packs
  Divisor slots, lanes, fixed_lanes;         // of a block; lanes = fixed_lanes * walk_lanes
  int32_t walk_lanes, walkers;               // of a block, and of all; the walkers take packs in turn
  Divisor tiles, fixed_blocks;               // blocks across the slots and the fixed axis
  int64_t chunks;                            // blocks that share a tile

  int64_t blocks() const { return chunks * tiles.value; }
};

// Drops the strides that are never followed, and makes one batch of them all where the rows allow it.
inline void merge_batches(ActivationBackwardProblem& problem) {
  bool even = true;
  for (Matrix* matrix : {&problem.grad, &problem.saved, &problem.dz}) {
    if (!matrix->data) *matrix = {};
    if (problem.m == 1) matrix->row_stride = matrix->batch_stride;
    if (problem.n == 1) matrix->col_stride = 0;
    even &= problem.batch == 1 || matrix->batch_stride == problem.m * matrix->row_stride;
  }
  if (!even) return;
  problem.m *= problem.batch;
  problem.batch = 1;
  problem.grad.batch_stride = problem.saved.batch_stride = problem.dz.batch_stride = 0;
}

inline bool has_dense_rows(const ActivationBackwardProblem& problem) {
  if (problem.m == 1 || problem.n == 1) return problem.m == 1;
  const Matrix& leader = problem.dz.data ? problem.dz : problem.saved.data ? problem.saved : problem.grad;
  return leader.col_stride == 1 || leader.row_stride != 1;
}

inline bool allows_packs(const ActivationBackwardProblem& problem, bool rows_dense, int width) {
  bool allowed = (rows_dense ? problem.n : problem.m) % width == 0;
  for (const Matrix* matrix : {&problem.grad, &problem.saved, &problem.dz}) {
    const int64_t along = rows_dense ? matrix->col_stride : matrix->row_stride;
    const int64_t across = rows_dense ? matrix->row_stride : matrix->col_stride;
    if (!matrix->data || (matrix == &problem.grad && along == 0)) continue;
    allowed &= along == 1 && across % width == 0 && matrix->batch_stride % width == 0 &&
               is_aligned(matrix->data, width * size_of(matrix->dtype));
  }
  return allowed;
}

inline void set_axes(const ActivationBackwardProblem& problem, Plan& plan, bool walks_batches) {
  const int pack_cols = plan.rows_dense ? plan.width : 1, pack_rows = plan.width / pack_cols;
  const int64_t rows = problem.m / pack_rows;
  plan.all_slots = problem.n / pack_cols;
  plan.all_fixed = walks_batches ? rows : problem.batch;
  plan.all_walked = walks_batches ? problem.batch : rows;
  const auto operand = [&](const Matrix& matrix) -> Operand {
    const int64_t row_stride = matrix.row_stride * pack_rows;
    const int64_t walk_stride = walks_batches ? matrix.batch_stride : row_stride;
    Operand result{matrix.data, matrix.col_stride * pack_cols, walks_batches ? row_stride : matrix.batch_stride,
                   walk_stride};
    if (plan.rows_dense && matrix.data) {
      // Walking backwards leaves in the cache the rows of dz that the next product starts with.
      result.data = static_cast<char*>(matrix.data) + (plan.all_walked - 1) * walk_stride * size_of(matrix.dtype);
      result.walk_stride = -walk_stride;
    }
    return result;
  };
  plan.grad = operand(problem.grad);
  plan.saved = operand(problem.saved);
  plan.dz = operand(problem.dz);
}

// Shapes a block of about `slots` slots, with more if the lanes would otherwise have less than a round each.
// Returns how many rounds a lane would take if one block did the whole walk.
inline int64_t shape_block(Plan& plan, int64_t slots, bool spans_fixed_axis) {
  slots = std::clamp<int64_t>(slots, 1, std::min<int64_t>(plan.all_slots, kThreads));
  const int64_t fixed_blocks = spans_fixed_axis ? ceil_div(plan.all_fixed, kThreads / slots) : plan.all_fixed;
  const int64_t fixed_lanes = ceil_div(plan.all_fixed, fixed_blocks);
  const int64_t rounds = ceil_div(plan.all_walked, depth_for(plan.width));
  plan.walk_lanes = std::min<int64_t>(kThreads / slots / fixed_lanes, rounds);
  plan.lanes = Divisor::of(fixed_lanes * plan.walk_lanes);
  plan.slots = Divisor::of(std::min<int64_t>(kThreads / plan.lanes.value, plan.all_slots));
  plan.fixed_lanes = Divisor::of(fixed_lanes);
  plan.fixed_blocks = Divisor::of(fixed_blocks);
  plan.tiles = Divisor::of(ceil_div(plan.all_slots, plan.slots.value));
  return ceil_div(rounds, plan.walk_lanes);
}

inline Plan make_plan(ActivationBackwardProblem problem) {
  constexpr int64_t kSmallPacks = 1 << 17, kSmallRounds = 6;  // within these, a second launch costs more than it saves
  constexpr int64_t kMostRounds = 1 << 12;                    // of one float32 sum
  constexpr int kSectorBytes = 32;

  merge_batches(problem);
  Plan plan = {};
  plan.rows_dense = has_dense_rows(problem);
  const int element_bytes = size_of(problem.grad.dtype), full_width = kPackBytes / element_bytes;
  plan.width = allows_packs(problem, plan.rows_dense, full_width) ? full_width : 1;
  const int64_t grad_stride = plan.rows_dense ? problem.grad.col_stride : problem.grad.row_stride;
  plan.grad_repeats = grad_stride == 0;
  const int64_t rows = plan.rows_dense ? problem.m : problem.m / plan.width;

  // Narrow blocks have many lanes, so each finishes its columns alone. A single slope needs a single block for that.
  const int sector_slots = plan.rows_dense ? kSectorBytes / (plan.width * element_bytes) : 1;
  set_axes(problem, plan, problem.batch > rows);
  int64_t rounds = shape_block(plan, problem.single_slope ? plan.all_slots : sector_slots, true);
  int64_t walk_chunks = 1;
  if (plan.all_slots * plan.all_fixed * plan.all_walked > kSmallPacks * (plan.width == 1 ? 4 : 1) ||
      rounds > kSmallRounds || plan.fixed_blocks.value > 1 || (problem.single_slope && plan.tiles.value > 1)) {
    int64_t slots = !plan.rows_dense ? 1 : plan.width == 1 ? 128 : 32;
    if (plan.rows_dense && plan.all_slots < 2 * slots) slots = plan.all_slots;
    if (grad_stride > 1) slots = kSectorBytes / element_bytes;  // a block then reads whole sectors along both axes
    // The walk takes the axis that leaves a thread more to do. A dense axis is first spread over a block's lanes.
    const bool walks_batches = problem.batch > (plan.rows_dense ? rows : ceil_div(rows, kThreads));
    set_axes(problem, plan, walks_batches);
    rounds = shape_block(plan, slots, plan.rows_dense || walks_batches);
    const int64_t blocks = int64_t{plan.tiles.value} * plan.fixed_blocks.value;
    const int64_t target_blocks = plan.width == 1 ? 1024 : 512;  // what a large card runs at once
    walk_chunks = std::clamp<int64_t>(target_blocks / blocks, 1, ceil_div(rounds, 2));
  }
  walk_chunks = std::max<int64_t>(walk_chunks, ceil_div(rounds, kMostRounds));
  plan.walkers = walk_chunks * plan.walk_lanes;
  plan.chunks = plan.fixed_blocks.value * walk_chunks;
  return plan;
}

}  // namespace fusedops::backward
