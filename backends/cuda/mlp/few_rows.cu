// The forward pass for few rows, whose time is that of one row's way through the layers.
//
// A block takes only 8 rows, and its warps share out the layers and their columns. All of them fetch their 16 rows of
// weights at once, straight into registers, and then wait for their turn. Activations pass from layer to layer through
// shared memory. The products are mma.sync, with the weights on the left, or FFMA in float32.
#include "../../common/epilogue.cuh"
#include "../../common/launch.cuh"
#include "activation.cuh"
#include "chunks.cuh"
#include "launchers.h"

namespace fusedops::mlp {
namespace {

constexpr int kTileRows = 8, kMaxWarps = 16;

// A warp waits for memory again after each kChunks of a row, which is worth doing only once.
constexpr int kMaxRowBytes = 2 * kChunks * kChunkBytes;
// An odd number of chunks keeps neighbouring rows of activations in different banks.
constexpr int kPitch = kMaxRowBytes + kChunkBytes, kBufferBytes = kTileRows * kPitch;

// Stage 0 fetches the input, and each further one is a layer.
struct Stage {
  View matrix;  // the input, or the weight
  int n;        // the weight's rows
  Activation activation;
  float slope;
  Vector bias, alpha;
  MlpResults results;
};

// A warp's work: 16 rows of a stage's matrix.
struct Task {
  uint8_t stage, first_row;
};

struct FewRowsParams {
  int64_t m;
  int task_count, depth;
  Task tasks[(kMaxMlpDepth + 1) * kMaxMlpWidth / kBlockRows];
  Stage stages[kMaxMlpDepth + 1];
};

// A bias or a slope on its way from memory. Nothing waits for it until it is read.
template <typename T>
class Term {
 public:
  __device__ Term(Vector vector, int col, float absent)
      : is_narrow_(sizeof(T) == 2 && vector.data && vector.dtype != DType::kFloat32) {
    bits_ = __float_as_uint(absent);
    const char* source = static_cast<const char*>(vector.data) + col * vector.stride * (is_narrow_ ? 2 : 4);
    if (sizeof(T) == 2) load_bits_if<2>(is_narrow_, source, narrow_bits_);
    load_bits_if<4>(vector.data && !is_narrow_, source, bits_);
  }

  __device__ float value() const {
    return is_narrow_ ? to_float(reinterpret_cast<const T&>(narrow_bits_)) : __uint_as_float(bits_);
  }

 private:
  bool is_narrow_;
  uint32_t bits_, narrow_bits_ = 0;
};

// Adds the products of a tile with the warp's weights. z[2 * c + r] is that of row c of the lane's pair with row r of
// the tile's pair number `quarter`.
template <typename T>
__device__ __forceinline__ void multiply(float (&z)[4], const Chunks& weights, int count, uint32_t tile,
                                         Share<T> share) {
  tile += 16 * share.quarter;
  if constexpr (sizeof(T) == 2) {
    float sums[2][4] = {};
    unrolled<kChunks>(count, [&](int c) {
      const uint4 x = shared_at<uint4>(tile + share.pair * kPitch + c * kChunkBytes);
      const auto& [first, second] = weights[c];
      mma<T>(sums[0], {first[0], second[0], first[1], second[1]}, x.x, x.y);
      mma<T>(sums[1], {first[2], second[2], first[3], second[3]}, x.z, x.w);
    });
    unrolled<4>([&](int i) { z[i] += sums[0][i] + sums[1][i]; });
  } else {
    // Each lane numbers the tile's pairs of rows from its own, so that all keep their first sums and give away their
    // last.
    float sums[4][4] = {};
    unrolled<kChunks>(count, [&](int c) {
      unrolled<kTileRows>([&](int row) {
        const float4 x = shared_at<float4>(tile + (2 * (row / 2 ^ share.quarter) + row % 2) * kPitch + c * kChunkBytes);
        const float values[4] = {x.x, x.y, x.z, x.w};
        unrolled<8>([&](int i) {
          float& sum = sums[row / 2][i % 2 * 2 + row % 2];
          sum = fmaf(__uint_as_float(weights[c][i % 2][i / 2]), values[i / 2], sum);
        });
      });
    });
    const auto from = [](int quarters, float sum) {
      return __shfl_xor_sync(kWholeWarp, sum, quarters * Share<T>::kQuarterStride);
    };
    unrolled<4>(
        [&](int i) { z[i] += (sums[0][i] + from(1, sums[1][i])) + (from(2, sums[2][i]) + from(3, sums[3][i])); });
  }
}

// Stores what multiply() gives a lane, from a row and a column on, to a dense matrix.
template <typename T>
__device__ __forceinline__ void store(const float (&z)[4], void* matrix, int cols, int col, Rows rows, int row) {
  T* first = static_cast<T*>(matrix) + (rows.first + row) * cols + col;
  unrolled<4>(
      [&](int i) { store_if(row + i % 2 < rows.count && col + i / 2 < cols, first + i % 2 * cols + i / 2, z[i]); });
}

// Writes a lane's share of the input's chunks to a tile.
template <typename T>
__device__ __forceinline__ void write_chunks(uint32_t tile, const Chunks& chunks, int count, Share<T> share) {
  if (2 * share.pair >= kTileRows) return;
  tile += 2 * share.pair * kPitch + 16 * share.quarter;
  unrolled<kChunks>(count, [&](int c) {
    unrolled<2>([&](int r) {
      const uint32_t* words = chunks[c][r];
      shared_at<uint4>(tile + r * kPitch + c * kChunkBytes) = {words[0], words[1], words[2], words[3]};
    });
  });
}

// Adds the bias to a lane's products, whose first column is `col`, activates them, and writes them to the next tile.
template <typename T>
__device__ __forceinline__ void finish(float (&z)[4], const Stage& stage, float term, int col, Rows rows, uint32_t tile,
                                       Share<T> share) {
  const auto term_of = [&](int quarter) {
    return __shfl_xor_sync(kWholeWarp, term, (quarter ^ share.quarter) * Share<T>::kQuarterStride);
  };
  const float biases[2] = {term_of(0), term_of(1)}, slopes[2] = {term_of(2), term_of(3)};
  const int row = 2 * share.quarter;
  unrolled<4>([&](int i) { z[i] += biases[i / 2]; });
  if (stage.results.preactivation) store<T>(z, stage.results.preactivation, stage.n, col, rows, row);
  with_activation(stage.activation, [&](auto tag) {
    unrolled<4>([&](int i) { z[i] = activate_in_chain<decltype(tag)::value, T>(z[i], slopes[i / 2]); });
  });
  unrolled<2>([&](int r) {
    const float2 pair = {col < stage.n ? z[r] : 0.0f, col + 1 < stage.n ? z[2 + r] : 0.0f};
    const uint32_t place = tile + (row + r) * kPitch + col * sizeof(T);
    if constexpr (sizeof(T) == 4) shared_at<float2>(place) = pair;
    if constexpr (sizeof(T) == 2) shared_at<uint32_t>(place) = pack<T>(pair.x, pair.y);
  });
}

template <typename T>
__global__ void __launch_bounds__(32 * kMaxWarps, 1) mlp_few_rows(const __grid_constant__ FewRowsParams params) {
  __shared__ __align__(16) char buffers[2][kBufferBytes];
  const Share<T> share;
  const int64_t first_row = int64_t{blockIdx.x} * kTileRows;
  const Rows rows{first_row, int(min(params.m - first_row, int64_t{kTileRows}))};

  // One barrier lies before each layer. Every warp passes them all, since racecheck cannot follow partial ones.
  int barriers = 0;
  const auto wait_for_stage = [&](int stage) {
#pragma unroll 1
    for (; barriers < min(stage, params.depth); ++barriers) barrier_sync();
  };
  wait_and_launch_dependents();
  // A stage has fewer tasks than kMaxWarps, so a warp's are of different stages.
#pragma unroll 1
  for (int index = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0); index < params.task_count; index += kMaxWarps) {
    const Task task = params.tasks[index];
    const Stage& stage = params.stages[task.stage];
    const uint32_t source = shared_address(buffers[1 - task.stage % 2]);
    const uint32_t target = shared_address(buffers[task.stage % 2]);
    const bool is_input = task.stage == 0;
    const int col = task.first_row + 2 * share.pair;
    // The four lanes of a pair of rows fetch its two biases and its two slopes.
    const bool has_slope = share.quarter >= 2;
    const Term<T> term(has_slope ? stage.alpha : stage.bias, min(col + share.quarter % 2, stage.n - 1),
                       has_slope ? stage.slope : kNoBias);
    float z[4] = {};
    int first = 0;
    do {
      const int count = chunks_of<T>(stage.matrix.cols) - first;
      alignas(16) Chunks chunks;
      load_chunks(chunks, first, count, stage.matrix, is_input ? rows : Rows{0, stage.n}, task.first_row, share);
      if (is_input) {
        write_chunks(target + first * kChunkBytes, chunks, count, share);
      } else {
        wait_for_stage(task.stage);
        multiply(z, chunks, count, source + first * kChunkBytes, share);
      }
    } while ((first += kChunks) < chunks_of<T>(stage.matrix.cols));
    if (!is_input) finish(z, stage, term.value(), col, rows, target, share);
    wait_for_stage(task.stage + 1);
    if (stage.results.out) store<T>(z, stage.results.out, stage.n, col, rows, 2 * share.quarter);
  }
  wait_for_stage(params.depth);
}

// Whether the rows of the input and of the weights are dense, and no longer than kMaxRowBytes.
bool has_short_rows(const Mlp& mlp, const Matrix& x) {
  const auto has_dense_rows = [](const MlpLayer& layer) { return layer.weight.col_stride == 1 || layer.k == 1; };
  const int k = mlp.layers[0].k, size = size_of(x.dtype);
  return (x.col_stride == 1 || k == 1) && k * size <= kMaxRowBytes &&
         std::all_of(mlp.layers, mlp.layers + mlp.depth, has_dense_rows);
}

}  // namespace

bool has_few_rows(const Mlp& mlp, const Matrix& x, const Card& card) {
  return mlp.m <= kTileRows * card.multiprocessors && has_short_rows(mlp, x);
}

Status launch_few_rows(const Launch& launch, const Mlp& mlp, const Matrix& x, const MlpResults* results) {
  if (!has_short_rows(mlp, x)) return "the kernel for few rows needs short, dense rows";
  FewRowsParams params;
  params.m = mlp.m, params.task_count = 0, params.depth = mlp.depth;
  const auto add_tasks = [&](int stage, int rows) {
    for (int row = 0; row < rows; row += kBlockRows) params.tasks[params.task_count++] = {uint8_t(stage), uint8_t(row)};
  };
  params.stages[0] = {view_of(x, 0, mlp.layers[0].k)};
  add_tasks(0, kTileRows);
  for (int index = 0; index < mlp.depth; ++index) {
    const MlpLayer& layer = mlp.layers[index];
    // The next layer reads whole chunks.
    const int padding = index + 1 < mlp.depth ? kChunkBytes / size_of(x.dtype) : 1;
    add_tasks(index + 1, ceil_div(layer.n, padding) * padding);
    params.stages[index + 1] = {view_of(layer.weight, 0, layer.k),
                                layer.n,
                                layer.activation,
                                layer.slope,
                                layer.bias,
                                layer.alpha,
                                results[index]};
  }
  const int threads = 32 * std::min(params.task_count, kMaxWarps);
  return for_element_type(x.dtype, [&](auto type) {
    return launch_blocks(mlp_few_rows<decltype(type)>, ceil_div(mlp.m, kTileRows), threads, params, launch);
  });
}

}  // namespace fusedops::mlp
