// The forward pass of a chain of layers.
#include <tuple>

#include "activation.cuh"
#include "chain.cuh"

namespace fusedops::mlp {
namespace {

// What a step does besides its product and its activation. The usual step does none of it, and finds so in two tests.
enum Extra : uint32_t {
  kReadsInput = 1,  // a panel of the first layer
  kSavesZ = 2,
  kStoresOut = 4,
  kIsRagged = 8,  // its outputs end within a span
  kIsLast = 16,
  kContinues = 32,  // the sums of the step before, since the input is wider than a tile
  kIsContinued = 64,
};

// One for each panel.
struct Step {
  uint32_t extras;
  Activation activation;
  int n;
  int bias;  // its index among the terms; the slopes follow it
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
  Step steps[kMaxPanels];
  // Each layer's two, and then zeros. The kernel's own shared memory has their copies.
  Terms terms[2 * kMaxMlpDepth + 1];
};

template <typename S>
__global__ void __launch_bounds__(32 * S::kMostWarps, 1) mlp_forward(const __grid_constant__ ForwardParams params) {
  using T = typename S::T;
  constexpr int kSpans = S::kSpans;
  const Chain& chain = params.chain;
  Worker<S> worker(chain);
  worker.start(params.x, 2 * chain.depth + (sizeof(T) == 4), [&](int index) {
    worker.load_vector(index, params.terms[index].vector, params.terms[index].cols, params.terms[index].absent);
  });

  Tile<float, kSpans> acc = {};
  // A layer's input, and then its output. In float32 the accumulators serve.
  Tile<T, kSpans> rounded_acc = {};
  Tile<T, kSpans>& a = std::get<sizeof(T) == 4>(std::tie(rounded_acc, acc));

  while (worker.has_rows()) {
    const Rows rows = worker.rows();
    worker.advance();
    worker.read_input(a, params.x, rows, chain.panels[0].k_spans);
#pragma unroll 1
    for (int p = 0;; ++p) {
      const Step& step = params.steps[p];
      const uint32_t extras = step.extras, bias = worker.vector(step.bias);
      const int spans = chain.panels[p].n_spans;
      worker.template multiply<false>(acc, a, p, [&](int s) { return broadcast(bias, s); }, extras & kContinues);
      if (extras & (kReadsInput | kSavesZ)) {
        if (extras & kReadsInput) {
          // In float32 there are no registers for the sums so far. They wait where the inputs that they came from were.
          constexpr bool kSumsWait = sizeof(T) == 4 && S::kWidth > 32;
          const uint32_t sums = worker.input_place;
          if (kSumsWait && extras & kContinues)
            unrolled<kSpans>(spans, [&](int s) { add(acc.spans[s], read_span<float>(sums, s)); });
          if (extras & kIsContinued) {
            if (kSumsWait)
              unrolled<kSpans>(
                  spans, [&](int s) { write_span(sums + s / kSpansInBlock<float> * kBlockBytes, s, acc.spans[s]); });
            read_tile(a, worker.input_place + (p + 1) * blocks_of<T>(S::kWidth) * kBlockBytes,
                      chain.panels[p + 1].k_spans);
            continue;
          }
          __syncwarp();
          if (worker.has_rows()) worker.load_input(params.x, worker.rows());
        }
        if (extras & kSavesZ) store_tile<T>(acc, worker.staging(), step.results.preactivation, step.n, 0, rows);
      }
      activate_tile(a, acc, spans, step.activation, bias + S::kVectorBytes);
      if (extras & (kStoresOut | kIsRagged)) {
        if (extras & kStoresOut) store_tile<T>(a, worker.staging(), step.results.out, step.n, 0, rows);
        if (extras & kIsLast) break;
        clear_padding(a, step.n);
      }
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
    if (params.x.cols <= S::kWidth) params.x = flat_if_faster<typename S::T>(params.x);
    for (int index = 0; index < depth; ++index) {
      const MlpLayer& layer = mlp.layers[first + index];
      const MlpResults& wanted = results[first + index];
      const uint32_t extras = (index == 0 ? kReadsInput : 0) | (wanted.preactivation ? kSavesZ : 0) |
                              (wanted.out ? kStoresOut : 0) | (layer.n % kSpan ? kIsRagged : 0);
      for (int col = 0; col < layer.k; col += S::kWidth) {
        const int k = std::min(layer.k - col, S::kWidth);
        const uint32_t joins = (col > 0 ? kContinues : 0) | (col + k < layer.k ? kIsContinued : 0);
        // The bias is added once: by the first panel in half precision, and by the last in float32.
        const int bias = 2 * (sizeof(typename S::T) == 4 && joins & kIsContinued ? depth : index);
        params.steps[params.chain.panel_count] = {extras | joins, layer.activation, layer.n, bias, wanted};
        run.add_panel(layer.n, k, layer.n, view_of(layer.weight, col, k));
      }
      params.terms[2 * index] = {layer.bias, layer.n, kNoBias};
      params.terms[2 * index + 1] = {layer.alpha, layer.n, layer.slope};
    }
    params.terms[2 * depth] = {{}, 1, kNoBias};
    Step& last = params.steps[params.chain.panel_count - 1];
    last.extras |= kStoresOut | kIsLast;

    // A block for staging costs warps. It is needed where results take it while the next rows are on their way.
    const auto fit_warps = [&](bool has_staging) {
      return run.fit_warps(params.x.cols, has_staging, (2 * depth + 1) * S::kVectorBytes, 0);
    };
    const auto is_staged = [](const Step& step) {
      return step.extras & (kSavesZ | kStoresOut) && needs_staging(step.n);
    };
    if (!fit_warps(false)) continue;
    if (params.chain.turns > params.chain.warpgroups && std::any_of(params.steps, &last + 1, is_staged) &&
        !fit_warps(true))
      continue;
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

Status fusedops_mlp(const Mlp* mlp, const Matrix* x, const MlpResults* results, const Context* context,
                    MlpKernel kernel) {
  Launch launch;
  FUSEDOPS_TRY(prepare_launch(*context, launch));
  if (kernel == MlpKernel::kFewRows) return launch_few_rows(launch, *mlp, *x, results);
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
