// tanh, sigmoid and add. A block owns a tile of the dense output, and a thread several packs of it.
#include <utility>

#include "activations.cuh"
#include "crossed_add.cuh"
#include "elementwise_layout.cuh"
#include "launch.cuh"
#include "pack.cuh"

namespace fusedops {
namespace {

constexpr int kThreads = 128;

// How the inputs are read.
enum class Reading {
  kAligned,  // a pack in one access
  kRagged,   // a pack element by element, as rows start anywhere; it may cross into the next row
  kStrided,  // no packs: neighbouring threads take neighbouring elements
};

// Packs that a thread has in flight. A ragged pack is several loads already.
template <Reading kReading>
constexpr int kDepth = kReading == Reading::kAligned  ? 2
                       : kReading == Reading::kRagged ? 1
                                                      : 4;

struct Input {
  const void* data;
  DType dtype;
};

struct Operands {
  ElementwiseOp op;
  float scalar;
  void* out;
  Input inputs[2];
};

// Long arguments make a launch slower, so the usual kernels have room for only a few axes.
template <Reading kReading>
constexpr int kRankFor = kReading == Reading::kStrided ? kMaxRank : 6;

template <Reading kReading>
struct KernelArguments : Operands {
  BasicLayout<kRankFor<kReading>> layout;
};

struct NoInput {};

// One pack of one input, on its way from memory.
template <typename T, int kWidth, bool kRagged, int kInput>
struct Reader {
  Pack<T, kRagged ? 1 : kWidth> packs[kRagged ? kWidth : 1];

  // `first` and `last` locate the pack's two ends.
  template <typename Arguments>
  __device__ __forceinline__ void request(const Arguments& arguments, const Location& first, const Location& last) {
    const T* data = static_cast<const T*>(arguments.inputs[kInput].data);
    const bool repeats = arguments.layout.axes[0].strides[kInput] == 0;
    if constexpr (kRagged) {
      const int in_next_row = last.column < first.column ? last.column + 1 : 0;
      const auto gather = [&](int stride) {
        const T* head = data + first.offsets[kInput];
        const T* tail = data + last.offsets[kInput];
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          packs[i].load((kWidth - i > in_next_row ? head : tail - (kWidth - 1) * stride) + i * stride);
        }
      };
      repeats ? gather(0) : gather(1);
    } else {
      packs[0].load(data + first.offsets[kInput], repeats);
    }
  }

  template <typename Arguments>
  __device__ __forceinline__ void receive(const Arguments& arguments, float (&values)[kWidth]) {
    if (arguments.layout.axes[0].strides[kInput] == 0) packs[0].repeat_first();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = kRagged ? packs[i][0] : packs[0][i];
  }
};

template <int kWidth, bool kRagged, int kInput>
struct Reader<NoInput, kWidth, kRagged, kInput> {
  __device__ __forceinline__ void request(const Operands&, const Location&, const Location&) {}

  __device__ __forceinline__ void receive(const Operands& arguments, float (&values)[kWidth]) {
    const Input& input = arguments.inputs[kInput];
    const float scalar = input.data ? load_as_float(input.data, input.dtype, 0) : arguments.scalar;
#pragma unroll
    for (float& value : values) value = scalar;
  }
};

template <Activation kActivation, typename Out, int kWidth>
__device__ __forceinline__ void activate_all(float (&values)[kWidth]) {
#pragma unroll
  for (float& value : values) value = activate<kActivation, Out>(value, 0.0f);
}

// Computes `kPacks` packs, a block's width apart, from element `start` on. Those that do not fit whole are left out.
template <typename Out, typename X, typename Y, int kWidth, bool kRagged, int kPacks, typename Arguments>
__device__ __forceinline__ void compute_packs(const Arguments& arguments, int64_t start) {
  constexpr bool kUnary = std::is_same_v<Y, NoInput>;
  constexpr int kEnds = kRagged ? 2 : 1, kSpacing = kThreads * kWidth;
  const int64_t remaining = arguments.layout.count - start;
  if (remaining < kWidth) return;
  const int room = remaining < kPacks * kSpacing ? remaining : kPacks * kSpacing;
  const auto fits = [&](int pack) { return pack * kSpacing + kWidth <= room; };

  // A pack past the end reads the first one again, which keeps the loads free of branches.
  int64_t ends[kPacks * kEnds];
#pragma unroll
  for (int i = 0; i < kPacks * kEnds; ++i) {
    ends[i] = start + (fits(i / kEnds) ? i / kEnds * kSpacing : 0) + i % kEnds * (kWidth - 1);
  }
  Location locations[kPacks * kEnds];
  arguments.layout.locate(ends, locations);

  Reader<X, kWidth, kRagged, 0> x[kPacks] = {};
  Reader<Y, kWidth, kRagged, 1> y[kPacks] = {};
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    x[pack].request(arguments, locations[pack * kEnds], locations[(pack + 1) * kEnds - 1]);
    y[pack].request(arguments, locations[pack * kEnds], locations[(pack + 1) * kEnds - 1]);
  }

  const auto finish = [&](auto operation) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      float values[kWidth];
      x[pack].receive(arguments, values);
      operation(pack, values);
      Out* target = static_cast<Out*>(arguments.out) + start + pack * kSpacing;
      if (fits(pack)) Pack<Out, kWidth>::rounded(values).store(target);
    }
  };
  if (kUnary && arguments.op == ElementwiseOp::kTanh) {
    finish([](int, float (&values)[kWidth]) { activate_all<Activation::kTanh, Out>(values); });
  } else if (kUnary && arguments.op == ElementwiseOp::kSigmoid) {
    finish([](int, float (&values)[kWidth]) { activate_all<Activation::kSigmoid, Out>(values); });
  } else {
    finish([&](int pack, float (&values)[kWidth]) {
      float addends[kWidth];
      y[pack].receive(arguments, addends);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] += addends[i];
    });
  }
}

template <typename Out, Reading kReading>
constexpr int kWidthFor = kReading == Reading::kStrided ? 1 : kPackWidth<Out>;

template <typename Out, typename X, typename Y, Reading kReading>
__global__ __launch_bounds__(kThreads) void elementwise_kernel(const KernelArguments<kReading> arguments) {
  wait_and_launch_dependents();
  constexpr int kWidth = kWidthFor<Out, kReading>, kPacks = kDepth<kReading>;
  const int64_t start = (block_index() * kPacks * kThreads + threadIdx.x) * kWidth;
  compute_packs<Out, X, Y, kWidth, kReading == Reading::kRagged, kPacks>(arguments, start);
  if (kWidth > 1 && block_index() == 0) {  // the elements after the last whole pack
    compute_packs<Out, X, Y, 1, false, 1>(arguments, (arguments.layout.count & -kWidth) + threadIdx.x);
  }
}

template <typename Out, typename X, typename Y, Reading kReading>
Status launch_reading(const Operands& operands, const Layout& layout, const Context& context) {
  const int64_t blocks = ceil_div(layout.count, kThreads * kDepth<kReading> * kWidthFor<Out, kReading>);
  const KernelArguments<kReading> arguments{operands, layout.shortened<kRankFor<kReading>>()};
  return launch_blocks(elementwise_kernel<Out, X, Y, kReading>, blocks, kThreads, arguments, context);
}

Reading choose_reading(const Operands& operands, const Layout& layout, int width) {
  if (layout.rank > kRankFor<Reading::kAligned>) return Reading::kStrided;
  const Axis& row = layout.axes[0];
  if (row.size.value < static_cast<uint64_t>(width) || std::max<int64_t>(row.strides[0], row.strides[1]) > 1) {
    return Reading::kStrided;
  }
  bool aligned = layout.rank == 1 || row.size.value % width == 0;
  for (int i = 0; i < 2; ++i) {
    if (row.strides[i] == 0) continue;
    aligned &= is_aligned(operands.inputs[i].data, width * size_of(operands.inputs[i].dtype));
    for (int d = 1; d < layout.rank; ++d) aligned &= layout.axes[d].strides[i] % width == 0;
  }
  return aligned ? Reading::kAligned : Reading::kRagged;
}

template <typename Out, typename X, typename Y>
Status launch_typed(const Operands& operands, const Layout& layout, const Context& context) {
  switch (choose_reading(operands, layout, kPackWidth<Out>)) {
    case Reading::kAligned:
      return launch_reading<Out, X, Y, Reading::kAligned>(operands, layout, context);
    case Reading::kRagged:
      return launch_reading<Out, X, Y, Reading::kRagged>(operands, layout, context);
    default:
      return launch_reading<Out, X, Y, Reading::kStrided>(operands, layout, context);
  }
}

}  // namespace
}  // namespace fusedops

fusedops::Status fusedops_elementwise(const fusedops::ElementwiseProblem* given, const fusedops::Context* context) {
  using namespace fusedops;
  ElementwiseProblem problem = *given;
  const bool binary = problem.op == ElementwiseOp::kAdd;
  // Addition commutes, so one order of each pair of dtypes is enough.
  if (binary && problem.x.dtype > problem.y.dtype) std::swap(problem.x, problem.y);

  Operands operands{problem.op, problem.scalar, problem.out.data};
  operands.inputs[0] = {problem.x.data, problem.x.dtype};
  operands.inputs[1] = {problem.y.data, problem.y.dtype};
  Layout layout;
  if (!make_layout(problem, layout)) return "the tensors have more than 2^40 elements";
  if (binary && crosses_layouts(layout)) return launch_crossed_add(problem, layout, *context);

  return for_element_type(problem.x.dtype, [&](auto type) {
    using X = decltype(type);
    if (!binary) return launch_typed<X, X, NoInput>(operands, layout, *context);
    if (problem.y.dtype == problem.x.dtype) return launch_typed<X, X, X>(operands, layout, *context);
    if (problem.y.dtype == DType::kFloat32) return launch_typed<float, X, float>(operands, layout, *context);
    return launch_typed<float, __half, __nv_bfloat16>(operands, layout, *context);
  });
}
