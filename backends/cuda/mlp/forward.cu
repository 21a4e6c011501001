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
  // Each layer's two, and then zeros. The kernel's own shared memory has their copies.
  Terms terms[2 * kMaxMlpDepth + 1];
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
      unrolled<16>([&](int i) { acc.spans[s][i] = activate<decltype(tag)::value, T>(acc.spans[s][i], slope[i]); });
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
  for (int index = worker.warp; index < 2 * chain.depth + (sizeof(T) == 4); index += worker.warps()) {
    worker.load_vector(terms(index), params.terms[index].vector, params.terms[index].cols, params.terms[index].absent);
  }
  worker.finish_loading();

  const int last_input_panel = chain.panel_count - chain.depth;
  const auto input_panel = [&](int p) { return worker.input() + p * blocks_of<T>(S::kWidth) * kBlockBytes; };
  Tile<T, kSpans> a = {};
  Tile<float, kSpans> acc = {};
  const auto read_input = [&](int p) { read_tile(a, input_panel(p), spans_of(chain.panels[p].k)); };
  while (worker.has_rows()) {
    const Rows rows = worker.rows();
    worker.advance();
    wait_for_blocks();
    read_input(0);
#pragma unroll 1
    for (int p = 0;; ++p) {
      const int index = max(p - last_input_panel, 0);
      const ForwardLayer layer = params.layers[index];
      const int spans = spans_of(layer.n);
      const uint32_t bias = terms(p == 0 || index > 0 ? 2 * index : 2 * chain.depth);
      worker.template multiply<false>(acc, a, p, [&](int s) { return broadcast(bias, s); });
      if (index == 0) {
        // An input that is wider than a tile takes a product for each panel.
        if constexpr (sizeof(T) == 2 && kSpans > 1) {
          while (p < last_input_panel) {
            read_input(++p);
            Product<T>::template accumulate<false>(acc, a, chain.panels[p], worker.shared + chain.panels[p].offset);
          }
        } else if constexpr (kSpans > 1) {
          // In float32 there are no registers for the sums so far. They wait where the inputs that they came from were.
          if (p > 0) unrolled<kSpans>(spans, [&](int s) { add(acc.spans[s], read_span<T>(input_panel(0), s)); });
          if (p < last_input_panel) {
            unrolled<kSpans>(spans, [&](int s) { write_span(input_panel(0) + s * kBlockBytes, s, acc.spans[s]); });
            read_input(p + 1);
            continue;
          }
        }
        __syncwarp();
        if (worker.has_rows()) worker.load_input(params.x, worker.rows());
      }
      const MlpResults& results = layer.results;
      if (results.preactivation) store_tile<T>(acc, worker.staging, results.preactivation, layer.n, 0, rows);
      activate_tile<T>(acc, layer, terms(2 * index + 1));
      round_tile(a, acc, spans);
      if (results.out) store_tile<T>(a, worker.staging, results.out, layer.n, 0, rows);
      if (index + 1 == chain.depth) break;
      clear_padding(a, layer.n);
    }
  }
}

// Runs as many layers from `first` on as fit in shared memory, and moves `first` and `x` past them.
template <typename S>
Status launch_run(const Launch& launch, const Mlp& mlp, const MlpResults* results, int& first, Matrix& x) {
  for (int depth = mlp.depth - first; depth > 0; --depth) {
    ForwardParams params;
    ChainLaunch<S> run(launch, params.chain, mlp.m, depth);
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
    params.terms[2 * depth] = {{}, 1, kNoBias};
    if (!run.fit_warps(params.x.cols, (2 * depth + 1) * S::kVectorBytes, 0)) continue;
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

bool fusedops_mlp_wins(const Mlp* mlp, bool allow_tf32, int32_t device) {
  const int size = size_of(mlp->layers[0].weight.dtype), width = widest_layer(*mlp);
  const auto row_bytes = [&](int index) { return ceil_div(mlp->layers[index].k * size, kRowBytes) * kRowBytes; };
  const auto weight_bytes = [&](int index) { return spans_of(mlp->layers[index].n) * kSpan * row_bytes(index); };
  // A launch for a single layer saves nothing.
  const int buffer_bytes = 2 * kWarpgroupRows * (row_bytes(0) + kRowBytes);
  if (mlp->depth < 2 || weight_bytes(0) + weight_bytes(1) + buffer_bytes > shared_limit_of(device)) return false;
  // The kernel has no TF32 form. Wide float32 layers keep it busier than the memory keeps TF32 products.
  if (allow_tf32 && width > 64) return false;
  // One warpgroup takes its 64 rows through every layer alone, where separate products would share out the columns too.
  // Only float32 has so much work in a row that, with few rows, this outweighs the launches saved.
  return size == 2 || width <= 32 || mlp->m >= (width <= 64 ? 512 : 4096);
}

Status fusedops_mlp(const Mlp* mlp, const Matrix* x, const MlpResults* results, const Context* context) {
  Launch launch;
  FUSEDOPS_TRY(prepare_launch(*context, launch));
  const int width = widest_layer(*mlp);
  Matrix input = *x;
  for (int first = 0; first < mlp->depth;) {
    const auto run = [&](auto shape) { return launch_run<decltype(shape)>(launch, *mlp, results, first, input); };
    FUSEDOPS_TRY(for_element_type(x->dtype, [&](auto type) -> Status {
      using T = decltype(type);
      constexpr bool kIsHalf = sizeof(T) == 2;
      if (width <= 32 && mlp->layers[0].k <= 32) return run(Shape<T, 32, kIsHalf ? 28 : 24>{});
      return width <= 64 ? run(Shape<T, 64, kIsHalf ? 20 : 16>{}) : run(Shape<T, 128, kIsHalf ? 16 : 12>{});
    }));
  }
  return nullptr;
}
