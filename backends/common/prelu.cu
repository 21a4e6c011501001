// Bias and PReLU, for any memory format and any sizes. Bias and slopes repeat along memory with a period of
// channels * inner elements, so where there are enough periods a thread takes packs that share them.
#include <numeric>

#include "activations.cuh"
#include "divisor.cuh"
#include "launch.cuh"
#include "pack.cuh"
#include "prelu_abi.h"

namespace fusedops {
namespace {

constexpr int kThreads = 256;
constexpr int kDepth = 4;  // packs that a thread has in flight

struct Arguments {
  PReluProblem problem;
  int64_t count, blocks;
  WideDivisor spacing;  // elements from one of a thread's packs to the next; kDepth of these are a tile
  bool is_periodic;     // the spacing is a whole number of periods
  WideDivisor inner, channels;
};

// The values of `vector` for a pack that starts at element `position` of `channel`.
template <int kWidth>
__device__ __forceinline__ void gather(const PReluProblem& problem, const Vector& vector, float absent, int64_t channel,
                                       int64_t position, float (&values)[kWidth]) {
#pragma unroll
  for (float& value : values) value = absent;
  if (!vector.data) return;
  with_element_type(vector.dtype, [&](auto type) {
    const auto* data = static_cast<const decltype(type)*>(vector.data);
    const bool one_value = vector.stride == 0 || position + kWidth <= problem.inner;
    values[0] = to_float(data[channel * vector.stride]);
    if (one_value) {
#pragma unroll
      for (float& value : values) value = values[0];
      return;
    }
    const int run = problem.inner < kWidth ? problem.inner : kWidth;
    int left = problem.inner - position;
#pragma unroll
    for (int i = 1; i < kWidth; ++i) {
      if (--left == 0) {
        left = run;
        channel = channel + 1 == problem.channels ? 0 : channel + 1;
      }
      values[i] = to_float(data[channel * vector.stride]);
    }
  });
}

template <typename T>
__global__ __launch_bounds__(kThreads) void prelu_kernel(const Arguments arguments) {
  constexpr int kWidth = kPackWidth<T>;
  const PReluProblem& problem = arguments.problem;
  // From the end backwards: the cache holds the end of what the last kernel wrote, and the next one reads the start.
  int64_t first = ((arguments.blocks - 1 - block_index()) * kThreads + threadIdx.x) * kWidth;
  const int64_t spacing = arguments.spacing.value, tile = arguments.spacing.take(first);
  first += tile * kDepth * spacing;
  wait_and_launch_dependents();
  if (block_index() >= arguments.blocks || first >= arguments.count) return;

  const T* x = static_cast<const T*>(problem.x);
  T* out = static_cast<T*>(problem.out);
  Pack<T, kWidth> packs[kDepth] = {};
#pragma unroll
  for (int pack = 0; pack < kDepth; ++pack) {
    const int64_t index = first + pack * spacing;
    if (index + kWidth <= arguments.count) packs[pack].load(x + index);
  }
  float bias[kWidth] = {}, slopes[kWidth] = {};
  const auto result = [&](float value, int i) { return activate<Activation::kPRelu>(value + bias[i], slopes[i]); };

  int64_t index = first;
#pragma unroll
  for (int pack = 0; pack < kDepth; ++pack, index += spacing) {
    if (pack == 0 || !arguments.is_periodic) {
      int64_t position = index;
      int64_t channel = arguments.inner.take(position);
      arguments.channels.take(channel);
      gather(problem, problem.bias, -0.0f, channel, position, bias);
      gather(problem, problem.alpha, problem.slope, channel, position, slopes);
    }
    if (index + kWidth > arguments.count) {  // at most one pack straddles the end
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (index + i < arguments.count) out[index + i] = from_float<T>(result(to_float(x[index + i]), i));
      }
      return;
    }
    float values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = result(packs[pack][i], i);
    Pack<T, kWidth>::rounded(values).store(out + index);
  }
}

}  // namespace
}  // namespace fusedops

fusedops::Status fusedops_prelu(const fusedops::PReluProblem* problem, const fusedops::Context* context) {
  using namespace fusedops;
  constexpr int64_t kLineBytes = 128, kMostSpacing = 1 << 18;
  const int64_t element_bytes = size_of(problem->dtype), block_span = kThreads * kPackBytes / element_bytes;
  const int64_t period = problem->channels * problem->inner, count = problem->outer * period;
  const int64_t unit = std::lcm(period, kLineBytes / element_bytes);
  const bool is_periodic = unit <= std::min<int64_t>(kMostSpacing, count / kDepth);
  const int64_t spacing = is_periodic ? ceil_div(block_span, unit) * unit : block_span;
  const int64_t blocks = ceil_div(ceil_div(count, kDepth * spacing) * spacing, block_span);
  const Arguments arguments{*problem,
                            count,
                            blocks,
                            WideDivisor::of(spacing),
                            is_periodic,
                            WideDivisor::of(problem->inner),
                            WideDivisor::of(problem->channels)};
  const auto kernel = for_element_type(problem->dtype, [](auto type) { return prelu_kernel<decltype(type)>; });
  return launch_blocks(kernel, blocks, kThreads, arguments, *context);
}
