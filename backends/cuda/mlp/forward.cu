// The forward pass of a chain of layers.
#include "chain.cuh"

namespace fusedops::mlp {
namespace {

struct ForwardLayer {
  Activation activation;
  int n;
  MlpResults results;
};

// A layer's bias or slopes.
struct Terms {
  Vector vector;
  int cols;
  float absent;
};

struct ForwardParams {
  View x;
  Chain chain;
  ForwardLayer layers[kMaxMlpDepth];
  Terms terms[2 * kMaxMlpDepth];  // the kernel's own shared memory has their copies
};

// The smooth activations are long, and so are called, not unrolled into every span.
template <typename T>
__device__ __noinline__ Span<float> activate_smooth(Span<float> z, Activation activation, bool is_whole) {
  with_activation(activation, [&](auto tag) {
    constexpr Activation kActivation = decltype(tag)::value;
    if constexpr (kActivation != Activation::kPRelu && kActivation != Activation::kRelu) {
      unrolled<2>(1 + is_whole, [&](int half) {
        unrolled<8>([&](int i) { z[8 * half + i] = activate<kActivation, T>(z[8 * half + i], 0.0f); });
      });
    }
  });
  return z;
}

template <typename T, int kSpans>
__device__ __forceinline__ void activate_tile(Tile<float, kSpans>& acc, const ForwardLayer& layer, uint32_t slopes) {
  const auto in_line = [&](auto tag) {
    unrolled<kSpans>(spans_of(layer.n), [&](int s) {
      const Span<float> slope = broadcast(slopes, s);
      unrolled<16>([&](int i) { acc.spans[s][i] = activate<decltype(tag)::value>(acc.spans[s][i], slope[i]); });
    });
  };
  if (layer.activation == Activation::kPRelu) return in_line(ActivationTag<Activation::kPRelu>{});
  if (layer.activation == Activation::kRelu) return in_line(ActivationTag<Activation::kRelu>{});
  if (layer.activation == Activation::kNone) return;
  unrolled<kSpans>(spans_of(layer.n), [&](int s) {
    acc.spans[s] = activate_smooth<T>(acc.spans[s], layer.activation, layer.n > s * kSpan + kSpan / 2);
  });
}

template <typename S>
__global__ void __launch_bounds__(32 * S::kMostWarps, 1) mlp_forward(const __grid_constant__ ForwardParams params) {
  using T = typename S::T;
  constexpr int kSpans = S::kSpans;
  const Chain& chain = params.chain;
  Worker<S> worker(chain);
  const auto terms = [&](int index) { return worker.rest() + index * S::kVectorBytes; };

  wait_and_launch_dependents();
  if (worker.has_rows()) worker.load_input(params.x, worker.rows());
  worker.load_weights();
#pragma unroll 1
  for (int index = worker.warp; index < 2 * chain.depth; index += worker.warps()) {
    worker.load_vector(terms(index), params.terms[index].vector, params.terms[index].cols, params.terms[index].absent);
  }
  worker.finish_loading();

  const int last_input_panel = chain.panel_count - chain.depth;
  while (worker.has_rows()) {
    const Rows rows = worker.rows();
    worker.advance();
    Tile<T, kSpans> a = {};
    Tile<float, kSpans> acc;
    const auto start_layer = [&](int index) {
      unrolled<kSpans>([&](int s) { acc.spans[s] = broadcast(terms(2 * index), s); });
    };
    start_layer(0);
    wait_for_blocks();
#pragma unroll 1
    for (int p = 0;; ++p) {
      const int index = p - last_input_panel;
      const ForwardLayer layer = params.layers[max(index, 0)];
      if (index <= 0) {
        a = read_tile<T, kSpans>(worker.input() + p * blocks_of<T>(S::kWidth) * kBlockBytes,
                                 spans_of(chain.panels[p].k));
        __syncwarp();
        if (index == 0 && worker.has_rows()) worker.load_input(params.x, worker.rows());
      }
      worker.template accumulate<false>(acc, a, p);
      if (index < 0) {
        a = {};  // tells the compiler that its registers are free
        continue;
      }
      const MlpResults& results = layer.results;
      if (results.preactivation) store_tile(rounded<T>(acc), worker.staging, results.preactivation, layer.n, 0, rows);
      activate_tile<T>(acc, layer, terms(2 * index + 1));
      a = rounded<T>(acc);
      if (results.out) store_tile(a, worker.staging, results.out, layer.n, 0, rows);
      if (index + 1 == chain.depth) break;
      clear_padding(a, layer.n);
      start_layer(index + 1);
    }
  }
}

// Runs as many layers from `first` on as fit in shared memory, and moves `first` and `x` past them.
template <typename S>
Status launch_run(const Launch& launch, int shared_limit, const Mlp& mlp, const MlpResults* results, int& first,
                  Matrix& x) {
  for (int depth = mlp.depth - first; depth > 0; --depth) {
    ForwardParams params;
    ChainLaunch<S> run(launch, shared_limit, params.chain, mlp.m, depth);
    params.x = view_of(x, 0, mlp.layers[first].k);
    for (int index = 0; index < depth; ++index) {
      const MlpLayer& layer = mlp.layers[first + index];
      for (int col = 0; col < layer.k; col += S::kWidth) {
        const int k = std::min(layer.k - col, S::kWidth);
        run.add_panel(layer.n, k, layer.n, view_of(layer.weight, col, k));
      }
      params.layers[index] = {layer.activation, layer.n, results[first + index]};
      params.terms[2 * index] = {layer.bias, layer.n, kNoBias};
      params.terms[2 * index + 1] = {layer.alpha, layer.n, layer.slope};
    }
    if (!run.fit_warps(params.x.cols, 2 * depth * S::kVectorBytes, 0)) continue;
    ForwardLayer& last = params.layers[depth - 1];
    if (!last.results.out) FUSEDOPS_TRY(launch.scratch(mlp.m * last.n * size_of(x.dtype), last.results.out));
    first += depth, x = dense(last.results.out, last.n, x.dtype);
    return run.template run<mlp_forward<S>>(params);
  }
  return kMlpTooLarge;
}

}  // namespace
}  // namespace fusedops::mlp

using namespace fusedops;
using namespace fusedops::mlp;

// One warpgroup takes its 64 rows through every layer alone, where separate products would share out the columns too.
// Only float32 has so much work in a row that, with few rows, this outweighs the launches saved.
bool fusedops_mlp_wins(const Mlp* mlp) {
  if (mlp->layers[0].weight.dtype != DType::kFloat32 || widest_layer(*mlp) <= 32) return true;
  return mlp->m >= (widest_layer(*mlp) <= 64 ? 512 : 4096);
}

Status fusedops_mlp(const Mlp* mlp, const Matrix* x, const MlpResults* results, const Context* context) {
  Launch launch;
  int shared_limit;
  FUSEDOPS_TRY(prepare_chain_launch(*context, launch, shared_limit));
  const int width = widest_layer(*mlp);
  Matrix input = *x;
  for (int first = 0; first < mlp->depth;) {
    const auto run = [&](auto shape) {
      return launch_run<decltype(shape)>(launch, shared_limit, *mlp, results, first, input);
    };
    FUSEDOPS_TRY(for_element_type(x->dtype, [&](auto type) -> Status {
      using T = decltype(type);
      constexpr bool kIsHalf = sizeof(T) == 2;
      if (width <= 32 && mlp->layers[0].k <= 32) return run(Shape<T, 32, kIsHalf ? 28 : 20>{});
      return width <= 64 ? run(Shape<T, 64, kIsHalf ? 20 : 12>{}) : run(Shape<T, 128, kIsHalf ? 12 : 8>{});
    }));
  }
  return nullptr;
}
