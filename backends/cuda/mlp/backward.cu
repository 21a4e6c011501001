// The backward pass of a chain of layers: every dz, the sums for biases and slopes, and the input's gradient.
#include "chain.cuh"

namespace fusedops::mlp {
namespace {

constexpr int kUnwanted = -1;

struct BackwardLayer {
  Activation activation;
  int n;
  int dbias, dalpha;  // where their sums lie among a warp's, or kUnwanted
  void* dz;
  View saved;
};

struct Slopes {
  Vector alpha;
  float slope;
};

// The kernel's own shared memory holds each layer's slopes, and then each warp's sums.
struct BackwardParams {
  View grad;
  Chain chain;
  void* dx;
  int dx_cols;
  int sum_count;
  float* block_sums;                   // [block][sum_count]
  BackwardLayer layers[kMaxMlpDepth];  // from the last to the first
  Slopes slopes[kMaxMlpDepth];
};

// Adds a span's columns to 16 sums in shared memory.
__device__ __forceinline__ void add_column_sums(uint32_t sums, const Span<float>& span) {
  float v[4];
  unrolled<4>([&](int i) { v[i] = span[i / 2 * 4 + i % 2] + span[i / 2 * 4 + i % 2 + 2]; });
  // A lane keeps the sum of one value and gives its partner the other, so each round halves the values.
  unrolled<2>([&](int round) {
    const int left = 2 >> round, partner = 8 * left;
    const bool keeps_second = lane_index() & partner;
    unrolled<2>(left, [&](int i) {
      const float given = __shfl_xor_sync(kWholeWarp, keeps_second ? v[i] : v[i + left], partner);
      v[i] = (keeps_second ? v[i + left] : v[i]) + given;
    });
  });
  const float sum = v[0] + __shfl_xor_sync(kWholeWarp, v[0], 4);
  if (lane_index() & 4) shared_at<float>(sums + 4 * (lane_index() / 16 * 8 + col_of(0) + lane_index() / 8 % 2)) += sum;
}

template <Activation kActivation, typename T>
__device__ __forceinline__ Span<float> through_activation(Span<float> grad, const Span<T>& saved,
                                                          const Span<float>& slopes = {}) {
  unrolled<kSpanValues>([&](int i) { grad[i] = backpropagate<kActivation, T>(grad[i], saved[i], slopes[i]); });
  return grad;
}

template <Activation kActivation, typename T>
__device__ __noinline__ Span<float> call_through_activation(Span<float> grad, Span<T> saved) {
  return through_activation<kActivation>(grad, saved);
}

// Takes the first `spans` spans of a gradient back through a layer's activation. `dalpha` is 0 if its sums are
// unwanted.
template <typename T, int kSpans>
__device__ __forceinline__ void through_activation(Tile<float, kSpans>& grad, const Tile<T, kSpans>& saved, int spans,
                                                   Activation activation, uint32_t slopes, uint32_t dalpha) {
  with_activation(activation, [&](auto tag) {
    constexpr Activation kActivation = decltype(tag)::value;
    // The long ones are called, not unrolled into every span.
    constexpr bool kIsLong =
        kActivation == Activation::kGelu || kActivation == Activation::kGeluTanh || kActivation == Activation::kSilu;
    unrolled<kSpans>(spans, [&](int s) {
      Span<float>& span = grad.spans[s];
      const Span<T>& z = saved.spans[s];
      if (kActivation == Activation::kPRelu && dalpha) {
        Span<float> terms;
        unrolled<kSpanValues>([&](int i) { terms[i] = z[i] > 0.0f ? 0.0f : span[i] * z[i]; });
        add_column_sums(dalpha + 4 * s * kSpan, terms);
      }
      if constexpr (kIsLong) {
        span = call_through_activation<kActivation>(span, z);
      } else {
        span = through_activation<kActivation>(span, z, broadcast(slopes, s));
      }
    });
  });
}

template <typename S>
__global__ void __launch_bounds__(32 * S::kMostWarps, 1) mlp_backward(const __grid_constant__ BackwardParams params) {
  using T = typename S::T;
  constexpr int kSpans = S::kSpans;
  const Chain& chain = params.chain;
  Worker<S> worker(chain);
  const auto sums_of = [&](int warp) {
    return worker.rest() + chain.depth * S::kVectorBytes + 4 * warp * params.sum_count;
  };
  const uint32_t sums = sums_of(worker.warp);

  for (int i = lane_index(); i < params.sum_count; i += 32) shared_at<float>(sums + 4 * i) = 0.0f;
  worker.start(params.grad, chain.depth, [&](int index) {
    worker.load_vector(index, params.slopes[index].alpha, params.layers[index].n, params.slopes[index].slope);
  });

  Tile<T, kSpans> dz = {};  // which also holds what is read, on its way
  Tile<float, kSpans> acc = {};
  while (worker.has_rows()) {
    const Rows rows = worker.rows();
    worker.advance();
    // The warp's input holds, in turn, the gradient, what each layer saved, and the next rows' gradient. Each is asked
    // for as soon as the one before it has been read. Step -1 reads the gradient.
#pragma unroll 1
    for (int p = -1;; ++p) {
      if (p < chain.depth) {
        const BackwardLayer& layer = params.layers[max(p, 0)];
        const int spans = spans_of(layer.n);
        if (p < 0 || layer.activation != Activation::kNone) {
          worker.read_input(dz, p < 0 ? params.grad : layer.saved, rows, spans);
          int next = p + 1;
          while (next < chain.depth && params.layers[next].activation == Activation::kNone) ++next;
          const bool is_saved = next < chain.depth;
          __syncwarp();
          if (is_saved || worker.has_rows()) {
            worker.load_input(is_saved ? params.layers[next].saved : params.grad, is_saved ? rows : worker.rows());
          }
          if (p < 0) {
            unrolled<kSpans>(spans,
                             [&](int s) { unrolled<kSpanValues>([&](int i) { acc.spans[s][i] = dz.spans[s][i]; }); });
            continue;
          }
          const uint32_t dalpha = layer.dalpha == kUnwanted ? 0 : sums + 4 * layer.dalpha;
          through_activation(acc, dz, spans, layer.activation, worker.vector(p), dalpha);
        }
        if (layer.dbias != kUnwanted) {
          unrolled<kSpans>(spans, [&](int s) { add_column_sums(sums + 4 * (layer.dbias + s * kSpan), acc.spans[s]); });
        }
        unrolled<kSpans>(spans, [&](int s) { dz.spans[s] = rounded<T>(acc.spans[s]); });
        if (layer.dz) store_tile<T>(dz, worker.staging(), layer.dz, layer.n, 0, rows);
        clear_padding(dz, layer.n);
      }
      if (p == chain.panel_count) break;
      worker.template multiply<true>(acc, dz, p, [](int) { return Span<float>{}; });
      if (const int dx_panel = p + 1 - chain.depth; dx_panel >= 0) {
        store_tile<T>(acc, worker.staging(), params.dx, params.dx_cols, dx_panel * S::kWidth, rows);
      }
    }
  }

  __syncthreads();
  for (int i = threadIdx.x; i < params.sum_count; i += blockDim.x) {
    float sum = 0.0f;
    for (int warp = 0; warp < worker.warps(); ++warp) sum += shared_at<float>(sums_of(warp) + 4 * i);
    params.block_sums[blockIdx.x * params.sum_count + i] = sum;
  }
}

struct JoinParams {
  struct Target {
    ColumnSums out;
    int first, cols;  // among a block's sums
    bool is_single;   // one value, summed over the columns too
  };

  const float* block_sums;
  int blocks, sum_count, target_count;
  Target targets[2 * kMaxMlpDepth];
};

constexpr int kJoinGroups = 8;

// A block for each target adds up what the backward kernel's blocks found, in a fixed order.
__global__ void __launch_bounds__(kJoinGroups* kMaxMlpWidth) mlp_join_sums(const __grid_constant__ JoinParams params) {
  __shared__ float partial[kJoinGroups][kMaxMlpWidth];
  const JoinParams::Target& target = params.targets[blockIdx.x];
  const int col = threadIdx.x % kMaxMlpWidth, group = threadIdx.x / kMaxMlpWidth;
  wait_and_launch_dependents();
  float sum = 0.0f;
#pragma unroll 8
  for (int block = group; col < target.cols && block < params.blocks; block += kJoinGroups) {
    sum += params.block_sums[block * params.sum_count + target.first + col];
  }
  partial[group][col] = sum;
  __syncthreads();
  if (threadIdx.x >= (target.is_single ? 32 : target.cols)) return;
  sum = 0.0f;
  for (int i = col; i < kMaxMlpWidth; i += target.is_single ? 32 : kMaxMlpWidth) {
    for (int g = 0; g < kJoinGroups; ++g) sum += partial[g][i];
  }
  if (target.is_single) {
    for (int partner = 16; partner > 0; partner /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, partner);
    if (col > 0) return;
  }
  store_from_float(target.out.data, target.out.dtype, col, sum);
}

// Adds the panels of a layer's weight, each of which makes some columns of the gradient of the layer's input.
template <typename S>
void add_panels(ChainLaunch<S>& run, const MlpLayer& layer) {
  for (int col = 0; col < layer.k; col += S::kWidth) {
    const int cols = std::min(layer.k - col, S::kWidth);
    const View view = view_of(layer.weight, col, cols);
    if constexpr (Product<typename S::T>::kCanTranspose) {
      run.add_panel(cols, layer.n, layer.n, view);
    } else {
      const Matrix transposed{view.data, 0, layer.weight.col_stride, layer.weight.row_stride, layer.weight.dtype};
      run.add_panel(cols, layer.n, cols, view_of(transposed, 0, layer.n));
    }
  }
}

// Runs as many layers before `end` as fit in shared memory, and moves `end` and `grad` back past them.
template <typename S>
Status launch_run(const Launch& launch, const Mlp& mlp, const MlpGradients* gradients, void* dx, int& end,
                  Matrix& grad) {
  for (int first = 0; first < end; ++first) {
    BackwardParams params;
    JoinParams join = {};
    const int depth = end - first;
    ChainLaunch<S> run(launch, params.chain, mlp.m, depth);
    for (int index = 0; index < depth; ++index) {
      const MlpLayer& layer = mlp.layers[end - 1 - index];
      const MlpGradients& wanted = gradients[end - 1 - index];
      if (dx || end - 1 - index > 0) add_panels(run, layer);
      const auto place = [&](const ColumnSums& out, bool is_single) {
        if (!out.data) return kUnwanted;
        join.targets[join.target_count++] = {out, join.sum_count, layer.n, is_single};
        return std::exchange(join.sum_count, join.sum_count + spans_of(layer.n) * kSpan);
      };
      const int dbias = place(wanted.dbias, false), dalpha = place(wanted.dalpha, wanted.single_slope);
      const View saved = flat_if_faster<typename S::T>(view_of(wanted.saved, 0, layer.n));
      params.layers[index] = {layer.activation, layer.n, dbias, dalpha, wanted.dz, saved};
      params.slopes[index] = {layer.alpha, layer.slope};
    }
    const int sum_bytes = join.sum_count * sizeof(float);
    if (!run.fit_warps(widest_layer(mlp), true, depth * S::kVectorBytes, sum_bytes)) continue;

    params.grad = flat_if_faster<typename S::T>(view_of(grad, 0, mlp.layers[end - 1].n));
    params.dx = dx, params.dx_cols = mlp.layers[first].k;
    if (first > 0) FUSEDOPS_TRY(launch.scratch(mlp.m * params.dx_cols * size_of(grad.dtype), params.dx));
    end = first, grad = dense(params.dx, params.dx_cols, grad.dtype);
    void* block_sums = nullptr;
    if (sum_bytes) FUSEDOPS_TRY(launch.scratch(run.blocks() * sum_bytes, block_sums));
    join.block_sums = params.block_sums = static_cast<float*>(block_sums);
    join.blocks = run.blocks(), params.sum_count = join.sum_count;
    FUSEDOPS_TRY(run.template run<mlp_backward<S>>(params));
    return sum_bytes ? launch_blocks(mlp_join_sums, join.target_count, kJoinGroups * kMaxMlpWidth, join, launch)
                     : nullptr;
  }
  return kMlpTooLarge;
}

}  // namespace
}  // namespace fusedops::mlp

using namespace fusedops;
using namespace fusedops::mlp;

Status fusedops_mlp_backward(const Mlp* mlp, const Matrix* grad, const MlpGradients* gradients, void* dx,
                             const Context* context) {
  Launch launch;
  FUSEDOPS_TRY(prepare_launch(*context, launch));
  Matrix upstream = *grad;
  for (int end = mlp->depth; end > 0;) {
    const auto run = [&](auto shape) {
      return launch_run<decltype(shape)>(launch, *mlp, gradients, dx, end, upstream);
    };
    FUSEDOPS_TRY(for_element_type(grad->dtype, [&](auto type) -> Status {
      using T = decltype(type);
      constexpr bool kIsHalf = sizeof(T) == 2;
      return widest_layer(*mlp) <= 64 ? run(Shape<T, 64, kIsHalf ? 16 : 12>{}) : run(Shape<T, 128, kIsHalf ? 12 : 8>{});
    }));
  }
  return nullptr;
}
