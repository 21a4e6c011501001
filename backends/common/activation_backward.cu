// The backward pass of a matmul's epilogue: dz, and the sums for bias and alpha, in one pass over memory.
//
// A thread keeps to one slot of columns and walks down the rows of all batches, so its sums stay in registers. Where
// rows are dense a pack spans several columns; where columns are dense it spans several rows of one column. The
// threads that share a slot are its lanes. Blocks that share columns leave partial sums for a second kernel.
#include <utility>

#include "activations.cuh"
#include "backward_abi.h"
#include "epilogue.cuh"
#include "launch.cuh"
#include "pack.cuh"

#ifndef BW_BLOCKS
#define BW_BLOCKS 1024
#define BW_DEPTH 4
#define BW_SCALAR 8
#define BW_SLOTS 32
#define BW_MIN 2
#endif

namespace fusedops {
namespace {

constexpr int kThreads = 256;
constexpr int kFinishThreads = 1024;
// These two fix the order of the sums, so they do not depend on the device.
constexpr int64_t kTargetBlocks = BW_BLOCKS;
constexpr int64_t kOneLaunchRounds = 4;  // a block this short is quicker than a second launch

// Packs that a thread has in flight: one round of its walk.
constexpr int depth_for(int width) { return width == 1 ? BW_SCALAR : BW_DEPTH; }

// How far a thread's pointer moves to its next pack.
struct Stride {
  int64_t within_batch, into_next_batch;
};

struct Arguments {
  ActivationBackwardProblem problem;
  bool rows_dense;
  int32_t slots, lanes;    // of a block
  int32_t pack_rows;       // rows that a pack spans
  int64_t tiles, chunks;   // blocks across the columns and down the rows
  int64_t chunk_steps;     // packs that a lane takes in a chunk
  int64_t row_step;        // from one of a lane's packs to the next, less whole batches
  Stride grad, saved, dz;  //
  ColumnSums sums[2];      // of dz and for alpha: the results, or a row of partial sums for each chunk
};

// Adds up the values of `count` threads that lie `spacing` apart, in a fixed order. The one at place 0 gets the sums.
template <int kBlock, int kValues>
__device__ __forceinline__ void sum_over_threads(float (&values)[kValues], float (*exchange)[kBlock], int place,
                                                 int count, int spacing) {
  while (count > 1) {
    const int kept = (count + 1) / 2;
    if (place >= kept && place < count) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) exchange[i][threadIdx.x] = values[i];
    }
    __syncthreads();
    if (place + kept < count) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] += exchange[i][threadIdx.x + kept * spacing];
    }
    count = kept;
  }
}

template <typename T, int kWidth>
__device__ __forceinline__ void store_dz(const Matrix& dz, int64_t offset, const float (&values)[kWidth]) {
  const auto store_as = [&](auto type) {
    using Dz = decltype(type);
    Pack<Dz, kWidth>::rounded(values).store(static_cast<Dz*>(dz.data) + offset);
  };
  if constexpr (sizeof(T) == 4) {
    with_element_type(dz.dtype, store_as);
  } else {
    store_as(T{});
  }
}

// Walks one lane's share of a chunk. `sums` gathers dz in its first half and alpha's terms in its second.
template <typename T, int kWidth>
__device__ __forceinline__ void walk(const Arguments& arguments, int64_t chunk, int lane, int64_t col,
                                     float (&sums)[2 * kWidth]) {
  constexpr int kDepth = kWidth == 1 ? BW_SCALAR : BW_DEPTH;
  const ActivationBackwardProblem& problem = arguments.problem;
  const int64_t start = (chunk * arguments.chunk_steps * arguments.lanes + lane) * arguments.pack_rows;
  const int64_t rows_left = problem.batch * problem.m - start;
  if (rows_left <= 0) return;
  const int64_t spacing = arguments.lanes * arguments.pack_rows;
  int64_t steps = rows_left < arguments.chunk_steps * spacing ? ceil_div(rows_left, spacing) : arguments.chunk_steps;

  const int64_t batch = problem.batch > 1 ? start / problem.m : 0;
  int64_t row = start - batch * problem.m;
  const T* grad = static_cast<const T*>(problem.grad.data) + offset_of(problem.grad, batch, row, col);
  int64_t saved = offset_of(problem.saved, batch, row, col), dz = offset_of(problem.dz, batch, row, col);
  const bool grad_repeats = (arguments.rows_dense ? problem.grad.col_stride : problem.grad.row_stride) == 0;

  float slopes[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    slopes[i] = load_vector(problem.alpha, 0, arguments.rows_dense ? col + i : col, problem.slope);
  }

  for (; steps > 0; steps -= kDepth) {
    const int live = steps < kDepth ? steps : kDepth;
    Pack<T, kWidth> grads[kDepth] = {}, saveds[kDepth] = {};
    uint32_t wraps = 0;
#pragma unroll
    for (int pack = 0; pack < kDepth; ++pack) {
      if (pack < live) grads[pack].load(grad, grad_repeats);
      if (pack < live && problem.saved.data) saveds[pack].load(static_cast<const T*>(problem.saved.data) + saved);
      row += arguments.row_step;
      const bool wrap = row >= problem.m;
      if (wrap) row -= problem.m;
      wraps |= uint32_t{wrap} << pack;
      grad += wrap ? arguments.grad.into_next_batch : arguments.grad.within_batch;
      saved += wrap ? arguments.saved.into_next_batch : arguments.saved.within_batch;
    }
    with_activation(problem.activation, [&](auto tag) {
      constexpr Activation kActivation = decltype(tag)::value;
#pragma unroll
      for (int pack = 0; pack < kDepth; ++pack) {
        if (pack >= live) break;
        if (grad_repeats) grads[pack].repeat_first();
        float values[kWidth];
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const float g = grads[pack][i], z = saveds[pack][i];
          values[i] = backpropagate<kActivation, T>(g, z, slopes[i]);
          sums[i] += values[i];
          if (kActivation == Activation::kPRelu && !(z > 0.0f)) sums[kWidth + i] = fmaf(g, z, sums[kWidth + i]);
        }
        if (problem.dz.data) store_dz<T>(problem.dz, dz, values);
        dz += wraps >> pack & 1 ? arguments.dz.into_next_batch : arguments.dz.within_batch;
      }
    });
  }
}

template <typename T, int kWidth>
__global__ __launch_bounds__(kThreads, BW_MIN) void activation_backward_kernel(const Arguments arguments) {
  __shared__ float exchange[2 * kWidth][kThreads];
  const ActivationBackwardProblem& problem = arguments.problem;
  const bool rows_dense = arguments.rows_dense;
  const int64_t chunk = block_index() / arguments.tiles, tile = block_index() % arguments.tiles;
  if (chunk >= arguments.chunks) return;

  // Neighbouring threads follow the dense axis.
  const int thread = threadIdx.x, slots = arguments.slots, lanes = arguments.lanes;
  const int slot = rows_dense ? thread % slots : thread / lanes, lane = rows_dense ? thread / slots : thread % lanes;
  const int pack_cols = rows_dense ? kWidth : 1;
  const int64_t col = (tile * slots + slot) * pack_cols;
  const bool active = slot < slots && lane < lanes && col < problem.n;

  float sums[2 * kWidth] = {};
  if (active) walk<T, kWidth>(arguments, chunk, lane, col, sums);

  const ColumnSums &dbias = arguments.sums[0], &dalpha = arguments.sums[1];
  if (!dbias.data && !dalpha.data) return;
#pragma unroll
  for (int i = 1; i < kWidth; ++i) {
    if (!rows_dense) sums[0] += sums[i];
    if (!rows_dense || problem.single_slope) sums[kWidth] += sums[kWidth + i];
  }
  if (problem.single_slope) {
    float total[1] = {sums[kWidth]};
    sum_over_threads(total, exchange, thread, kThreads, 1);
    if (thread == 0) store_from_float(dalpha.data, dalpha.dtype, block_index(), total[0]);
    __syncthreads();
  }
  sum_over_threads(sums, exchange, active ? lane : lanes, lanes, rows_dense ? slots : 1);
  if (!active || lane > 0) return;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (i >= pack_cols) break;
    const int64_t index = chunk * problem.n + col + i;
    if (dbias.data) store_from_float(dbias.data, dbias.dtype, index, sums[i]);
    if (dalpha.data && !problem.single_slope) store_from_float(dalpha.data, dalpha.dtype, index, sums[kWidth + i]);
  }
}

// A dense [rows, cols] matrix of partial sums, and where its column sums go.
struct Partials {
  const float* data;
  int64_t rows, cols;
  ColumnSums result;
  int32_t slots;  // columns that a block takes
  int64_t blocks;
};

struct FinishArguments {
  Partials first, second;
};

__global__ __launch_bounds__(kFinishThreads) void finish_sums_kernel(const FinishArguments arguments) {
  __shared__ float exchange[1][kFinishThreads];
  const bool is_first = block_index() < arguments.first.blocks;
  const Partials partials = is_first ? arguments.first : arguments.second;
  const int lanes = kFinishThreads / partials.slots, lane = threadIdx.x / partials.slots;
  const int64_t tile = block_index() - (is_first ? 0 : arguments.first.blocks);
  const int64_t col = tile * partials.slots + threadIdx.x % partials.slots;
  float sum[1] = {};
  if (col < partials.cols) {
#pragma unroll 8
    for (int64_t row = lane; row < partials.rows; row += lanes) sum[0] += partials.data[row * partials.cols + col];
  }
  sum_over_threads(sum, exchange, lane, lanes, partials.slots);
  if (lane == 0 && col < partials.cols) store_from_float(partials.result.data, partials.result.dtype, col, sum[0]);
}

// Whether rows rather than columns are the dense axis.
bool has_dense_rows(const ActivationBackwardProblem& problem) {
  if (problem.m == 1 || problem.n == 1) return problem.m == 1;
  const Matrix& leader = problem.dz.data ? problem.dz : problem.saved.data ? problem.saved : problem.grad;
  return leader.col_stride == 1 || leader.row_stride != 1;
}

// Drops the strides that are never followed, and makes one batch of them all where the rows allow it.
void simplify(ActivationBackwardProblem& problem) {
  bool even = true;
  for (Matrix* matrix : {&problem.grad, &problem.saved, &problem.dz}) {
    if (!matrix->data) *matrix = {};
    if (problem.m == 1) matrix->row_stride = matrix->batch_stride;
    if (problem.n == 1) matrix->col_stride = 0;
    even &= problem.batch == 1 || matrix->batch_stride == problem.m * matrix->row_stride;
  }
  if (even) {
    problem.m *= std::exchange(problem.batch, 1);
    problem.grad.batch_stride = problem.saved.batch_stride = problem.dz.batch_stride = 0;
  }
  if (!problem.dalpha.data) problem.single_slope = false;
}

bool allows_packs(const ActivationBackwardProblem& problem, bool rows_dense, int width) {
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

// Chooses the shape of a block and how many there are.
void divide_work(Arguments& arguments, int width) {
  const ActivationBackwardProblem& problem = arguments.problem;
  const int64_t depth = depth_for(width), pack_bytes = width * size_of(problem.grad.dtype);
  const int64_t all_slots = arguments.rows_dense ? problem.n / width : problem.n;
  const int64_t packs = problem.batch * problem.m / arguments.pack_rows;  // down one slot
  const int64_t most_lanes = ceil_div(packs, depth);                      // that still have a full round each
  const auto shape_block = [&](int64_t most_slots) {
    arguments.tiles = ceil_div(all_slots, std::clamp<int64_t>(most_slots, 1, kThreads));
    arguments.slots =
        most_slots < all_slots ? std::clamp<int64_t>(most_slots, 1, kThreads) : ceil_div(all_slots, arguments.tiles);
    arguments.lanes = kThreads / arguments.slots;
    return ceil_div(most_lanes, arguments.lanes);  // the rounds that one block would need
  };

  // Narrow blocks have many lanes, so a small problem needs no second chunk. A single slope needs a single block.
  const int64_t slots_to_fill = kThreads / most_lanes, sector_slots = arguments.rows_dense ? 32 / pack_bytes : 1;
  const int64_t rounds = shape_block(problem.single_slope ? all_slots : std::max<int64_t>(slots_to_fill, sector_slots));
  arguments.chunks = 1;
  if (rounds > kOneLaunchRounds || (problem.single_slope && arguments.tiles > 1) ||
      (rounds > 1 && all_slots * packs > kTargetBlocks * kThreads)) {
    const bool grad_crosses = (arguments.rows_dense ? problem.grad.col_stride : problem.grad.row_stride) > 1;
    int64_t slots = arguments.rows_dense ? (width == 1 ? 128 : BW_SLOTS) : 1;
    if (arguments.rows_dense && all_slots < 2 * slots) slots = all_slots;
    if (grad_crosses) slots = 16;  // a block then reads whole sectors along both axes
    arguments.chunks = std::min<int64_t>(shape_block(std::max<int64_t>(slots_to_fill, slots)),
                                         ceil_div(kTargetBlocks, arguments.tiles));
  }
  arguments.chunk_steps = ceil_div(most_lanes, arguments.lanes * arguments.chunks) * depth;
  arguments.chunks = ceil_div(packs, arguments.chunk_steps * arguments.lanes);
}

void set_strides(Arguments& arguments) {
  const ActivationBackwardProblem& problem = arguments.problem;
  const int64_t rows = arguments.lanes * arguments.pack_rows;
  arguments.row_step = rows % problem.m;
  const auto stride_of = [&](const Matrix& matrix) -> Stride {
    const int64_t within_batch = offset_of(matrix, rows / problem.m, arguments.row_step, 0);
    return {within_batch, within_batch + offset_of(matrix, 1, -problem.m, 0)};
  };
  arguments.grad = stride_of(problem.grad);
  arguments.saved = stride_of(problem.saved);
  arguments.dz = stride_of(problem.dz);
}

// What the blocks leave of one sum: nothing to finish if it is not wanted or they complete it themselves.
Partials partials_of(ColumnSums result, int64_t rows, int64_t cols) {
  if (!result.data || rows == 1) return {nullptr, 0, 0, result, 1, 0};
  int32_t slots = kFinishThreads;
  while (slots > 8 && kFinishThreads / slots * 4 < rows) slots /= 2;
  while (slots >= 2 * cols) slots /= 2;
  return {nullptr, rows, cols, result, slots, ceil_div(cols, slots)};
}

}  // namespace
}  // namespace fusedops

fusedops::Status fusedops_activation_backward(const fusedops::ActivationBackwardProblem* given,
                                              const fusedops::Context* context) {
  using namespace fusedops;
  Arguments arguments{*given};
  ActivationBackwardProblem& problem = arguments.problem;
  simplify(problem);
  arguments.rows_dense = has_dense_rows(problem);
  const int full_width = kPackBytes / size_of(problem.grad.dtype);
  const int width = allows_packs(problem, arguments.rows_dense, full_width) ? full_width : 1;
  arguments.pack_rows = arguments.rows_dense ? 1 : width;
  divide_work(arguments, width);
  set_strides(arguments);

  const int64_t blocks = arguments.tiles * arguments.chunks;
  FinishArguments finish{partials_of(problem.dbias, arguments.chunks, problem.n),
                         problem.single_slope ? partials_of(problem.dalpha, blocks, 1)
                                              : partials_of(problem.dalpha, arguments.chunks, problem.n)};
  const int64_t finish_blocks = finish.first.blocks + finish.second.blocks;
  arguments.sums[0] = problem.dbias;
  arguments.sums[1] = problem.dalpha;
  if (finish_blocks > 0) {
    const int64_t first_count = finish.first.rows * finish.first.cols;
    const int64_t count = first_count + finish.second.rows * finish.second.cols;
    float* scratch = static_cast<float*>(context->allocate(context->owner, count * sizeof(float)));
    if (!scratch) return "out of memory for the partial sums";
    finish.first.data = scratch;
    finish.second.data = scratch + first_count;
    if (finish.first.blocks) arguments.sums[0] = {scratch, DType::kFloat32};
    if (finish.second.blocks) arguments.sums[1] = {scratch + first_count, DType::kFloat32};
  }

  const auto kernel = for_element_type(problem.grad.dtype, [&](auto type) {
    using T = decltype(type);
    return width == 1 ? activation_backward_kernel<T, 1> : activation_backward_kernel<T, kPackWidth<T>>;
  });
  const Status status = launch_blocks(kernel, blocks, kThreads, arguments, *context);
  if (status || finish_blocks == 0) return status;
  return launch_blocks(finish_sums_kernel, finish_blocks, kFinishThreads, finish, *context);
}
