// The backward pass of a matmul's epilogue: dz, and the sums for bias and alpha, in one pass over memory.
// Blocks that share columns leave partial sums, which a second kernel adds in a fixed order.
#include "activations.cuh"
#include "backward_plan.cuh"
#include "launch.cuh"

namespace fusedops::backward {
namespace {

constexpr int kResidentBlocks = 4;  // caps the registers; with fewer blocks, too few loads are in flight
constexpr int kFinishThreads = 1024;

struct Arguments {
  Plan plan;
  Activation activation;
  float slope;
  Vector alpha, bias;
  DType dz_dtype;
  bool single_slope;
  ColumnSums dbias, dalpha;  // the results, or a row of partial sums for each chunk
  int64_t n;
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
__device__ __forceinline__ void store_dz(const Arguments& arguments, int64_t offset, const float (&values)[kWidth]) {
  const auto store_as = [&](auto type) {
    using Dz = decltype(type);
    Pack<Dz, kWidth>::rounded(values).store(static_cast<Dz*>(arguments.plan.dz.data) + offset);
  };
  if constexpr (sizeof(T) == 4) {
    with_element_type(arguments.dz_dtype, store_as);
  } else {
    store_as(T{});
  }
}

template <int kWidth>
__device__ __forceinline__ void load_vector(const Plan& plan, const Vector& vector, float absent, int64_t slot,
                                            float (&values)[kWidth]) {
#pragma unroll
  for (float& value : values) value = absent;
  if (!vector.data) return;
  with_element_type(vector.dtype, [&](auto type) {
    const auto* data = static_cast<const decltype(type)*>(vector.data);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      values[i] = to_float(data[(plan.rows_dense ? slot * kWidth + i : slot) * vector.stride]);
    }
  });
}

// One lane's walk, from pack `first` on. `sums` gathers dz in its first half and alpha's terms in its second.
template <typename T, int kWidth, bool kAddsBias>
__device__ __forceinline__ void walk(const Arguments& arguments, int64_t slot, int64_t fixed, int64_t first,
                                     float (&sums)[2 * kWidth]) {
  constexpr int kDepth = depth_for(kWidth);
  const Plan& plan = arguments.plan;
  const auto start_of = [&](const Operand& operand) {
    return slot * operand.slot_stride + fixed * operand.fixed_stride + first * operand.walk_stride;
  };
  const T* grad = static_cast<const T*>(plan.grad.data) + start_of(plan.grad);
  const T* saved = static_cast<const T*>(plan.saved.data) + start_of(plan.saved);
  int64_t dz = start_of(plan.dz);
  float slopes[kWidth], bias[kWidth];
  load_vector(plan, arguments.alpha, arguments.slope, slot, slopes);
  if constexpr (kAddsBias) load_vector(plan, arguments.bias, 0.0f, slot, bias);

  const int spacing = plan.walkers;
  for (int64_t left = plan.all_walked - first; left > 0; left -= kDepth * spacing) {
    Pack<T, kWidth> grads[kDepth] = {}, saveds[kDepth] = {};
#pragma unroll
    for (int pack = 0; pack < kDepth; ++pack) {
      if (pack * spacing < left) grads[pack].load(grad, plan.grad_repeats);
      if (pack * spacing < left && plan.saved.data) saveds[pack].load(saved);
      grad += plan.grad.walk_stride * spacing;
      saved += plan.saved.walk_stride * spacing;
    }
    with_activation(kAddsBias ? Activation::kPRelu : arguments.activation, [&](auto tag) {
      constexpr Activation kActivation = decltype(tag)::value;
#pragma unroll
      for (int pack = 0; pack < kDepth; ++pack, dz += plan.dz.walk_stride * spacing) {
        if (pack * spacing >= left) continue;
        if (plan.grad_repeats) grads[pack].repeat_first();
        float values[kWidth];
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const float g = grads[pack][i], z = kAddsBias ? saveds[pack][i] + bias[i] : saveds[pack][i];
          values[i] = backpropagate<kActivation, T>(g, z, slopes[i]);
          sums[i] += values[i];
          if (kActivation == Activation::kPRelu && !(z > 0.0f)) sums[kWidth + i] = fmaf(g, z, sums[kWidth + i]);
        }
        if (plan.dz.data) store_dz<T>(arguments, dz, values);
      }
    });
  }
}

template <int kWidth>
__device__ __forceinline__ void store_sums(const ColumnSums& target, int64_t index, int count, const float* sums) {
  if (!target.data) return;
  with_element_type(target.dtype, [&](auto type) {
    using Sum = decltype(type);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) static_cast<Sum*>(target.data)[index + i] = from_float<Sum>(sums[i]);
    }
  });
}

template <typename T, int kWidth, bool kAddsBias>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void activation_backward_kernel(const Arguments arguments) {
  __shared__ float exchange[2 * kWidth][kThreads];
  const Plan& plan = arguments.plan;
  uint32_t tile = block_index();
  const uint32_t chunk = plan.tiles.take(tile);
  if (chunk >= plan.chunks) return;  // never all blocks, so the others wait for the previous kernel
  uint32_t fixed_block = chunk;
  const int64_t walk_chunk = plan.fixed_blocks.take(fixed_block);

  // Neighbouring threads follow the dense axis.
  uint32_t near = threadIdx.x;
  const uint32_t far = (plan.rows_dense ? plan.slots : plan.lanes).take(near);
  const uint32_t own_slot = plan.rows_dense ? near : far, lane = plan.rows_dense ? far : near;
  uint32_t fixed_lane = lane;
  const uint32_t walk_lane = plan.fixed_lanes.take(fixed_lane);
  const int64_t slot = int64_t{tile} * plan.slots.value + own_slot;
  const int64_t fixed = int64_t{fixed_block} * plan.fixed_lanes.value + fixed_lane;
  const int64_t first = walk_chunk * plan.walk_lanes + walk_lane;
  const bool active = own_slot < plan.slots.value && lane < plan.lanes.value && slot < plan.all_slots;

  wait_and_launch_dependents();
  float sums[2 * kWidth] = {};
  if (active && fixed < plan.all_fixed) walk<T, kWidth, kAddsBias>(arguments, slot, fixed, first, sums);

  if (!arguments.dbias.data && !arguments.dalpha.data) return;
#pragma unroll
  for (int i = 1; i < kWidth; ++i) {
    if (!plan.rows_dense) sums[0] += sums[i];
    if (!plan.rows_dense || arguments.single_slope) sums[kWidth] += sums[kWidth + i];
  }
  if (arguments.single_slope) {
    float total[1] = {sums[kWidth]};
    sum_over_threads(total, exchange, threadIdx.x, kThreads, 1);
    if (threadIdx.x == 0) store_sums<1>(arguments.dalpha, block_index(), 1, total);
    __syncthreads();
  }
  sum_over_threads(sums, exchange, active ? lane : kThreads, plan.lanes.value, plan.rows_dense ? plan.slots.value : 1);
  if (!active || lane > 0) return;
  const int cols = plan.rows_dense ? kWidth : 1;
  const int64_t index = chunk * arguments.n + slot * cols;
  store_sums<kWidth>(arguments.dbias, index, cols, sums);
  if (!arguments.single_slope) store_sums<kWidth>(arguments.dalpha, index, cols, sums + kWidth);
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
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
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

// What the blocks leave of one sum: nothing to finish if it is not wanted or they complete it themselves.
Partials partials_of(ColumnSums result, int64_t rows, int64_t cols) {
  if (!result.data || rows == 1) return {nullptr, 0, 0, result, 1, 0};
  int32_t slots = kFinishThreads;
  while (slots > 8 && kFinishThreads / slots * 4 < rows) slots /= 2;
  while (slots >= 2 * cols) slots /= 2;
  return {nullptr, rows, cols, result, slots, ceil_div(cols, slots)};
}

}  // namespace
}  // namespace fusedops::backward

fusedops::Status fusedops_activation_backward(const fusedops::ActivationBackwardProblem* given,
                                              const fusedops::Context* context) {
  using namespace fusedops;
  using namespace fusedops::backward;
  ActivationBackwardProblem problem = *given;
  problem.single_slope &= problem.dalpha.data != nullptr;
  const Plan plan = make_plan(problem);
  Arguments arguments{plan,           problem.activation, problem.slope,        problem.alpha,
                      problem.bias,   problem.dz.dtype,   problem.single_slope, problem.dbias,
                      problem.dalpha, problem.n};

  FinishArguments finish{partials_of(problem.dbias, plan.chunks, problem.n),
                         problem.single_slope ? partials_of(problem.dalpha, plan.blocks(), 1)
                                              : partials_of(problem.dalpha, plan.chunks, problem.n)};
  const int64_t finish_blocks = finish.first.blocks + finish.second.blocks;
  if (finish_blocks > 0) {
    const int64_t first_count = finish.first.rows * finish.first.cols;
    const int64_t count = first_count + finish.second.rows * finish.second.cols;
    float* scratch = static_cast<float*>(context->allocate(context->owner, count * sizeof(float)));
    if (!scratch) return "out of memory for the partial sums";
    finish.first.data = scratch;
    finish.second.data = scratch + first_count;
    if (finish.first.blocks) arguments.dbias = {scratch, DType::kFloat32};
    if (finish.second.blocks) arguments.dalpha = {scratch + first_count, DType::kFloat32};
  }

  const auto kernel = for_element_type(problem.grad.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kWidth = kPackWidth<T>;
    if (problem.bias.data) {
      return plan.width == 1 ? activation_backward_kernel<T, 1, true> : activation_backward_kernel<T, kWidth, true>;
    }
    return plan.width == 1 ? activation_backward_kernel<T, 1, false> : activation_backward_kernel<T, kWidth, false>;
  });
  const Status status = launch_blocks(kernel, plan.blocks(), kThreads, arguments, *context);
  if (status || finish_blocks == 0) return status;
  return launch_blocks(finish_sums_kernel, finish_blocks, kFinishThreads, finish, *context);
}
