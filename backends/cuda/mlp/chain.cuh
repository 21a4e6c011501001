// What the forward and backward kernels share. A block of threads copies every weight to shared memory once. From then
// on its warpgroups are on their own: each takes 64 rows at a time through all the layers, with no barrier.
#pragma once

#include <algorithm>

#include "../../common/epilogue.cuh"
#include "../../common/launch.cuh"
#include "../../common/mlp_abi.h"
#include "../launch.h"
#include "float_product.cuh"

namespace fusedops::mlp {

constexpr int kWarpgroupRows = 4 * kBlockRows;

// A kernel instance: tiles of kWidth columns, and as many warps as then have registers.
template <typename Element, int kWidth_, int kMostWarps_>
struct Shape {
  using T = Element;
  static constexpr int kWidth = kWidth_, kSpans = kWidth / kSpan, kMostWarps = kMostWarps_;
  static constexpr int kVectorBytes = kWidth * sizeof(float), kScaleBytes = kWidth * Product<T>::kScaleBytesPerRow;
};

// Only the first layer's inputs can be wider than a tile, and then it has 64 columns or more.
constexpr int kMaxPanels = kMaxMlpInputs / 64 + kMaxMlpDepth - 1;

// Shared memory holds the panels, each warp's blocks, the panels' scales, and then what else the kernel needs.
struct Chain {
  int64_t m;
  int depth, panel_count;
  int buffers_offset, buffer_bytes;  // the first warp's blocks: one for staging results, then its input
  int scales_offset, rest_offset;
  Panel panels[kMaxPanels];  // in the order of use
};

// A warp's place in the kernel.
template <typename S>
class Worker {
 public:
  using T = typename S::T;

  __device__ explicit Worker(const Chain& chain) : chain_(chain) {
    extern __shared__ __align__(1024) char memory[];
    // The shuffles tell the compiler that these are the same in every lane, and worth keeping.
    shared = __shfl_sync(kWholeWarp, shared_address(memory), 0);
    warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    staging = shared + chain.buffers_offset + warp * chain.buffer_bytes;
    // Neighbouring rows go to different blocks, so that few of them still reach many multiprocessors.
    first_row_ = (blockIdx.x + gridDim.x * (warp / 4)) * kWarpgroupRows + warp % 4 * kBlockRows;
  }

  // Whether this warp's warpgroup has rows left.
  __device__ bool has_rows() const { return first_row_ - warp % 4 * kBlockRows < chain_.m; }
  __device__ Rows rows() const { return {first_row_, int(min(chain_.m - first_row_, int64_t{kBlockRows}))}; }
  __device__ void advance() { first_row_ += row_step(); }
  __device__ int warps() const { return blockDim.x / 32; }

  __device__ uint32_t input() const { return staging + kBlockBytes; }
  __device__ uint32_t rest() const { return shared + chain_.rest_offset; }
  __device__ void load_input(const View& view, Rows rows) const {
    // Single 16-bit values have to be waited for, so L2 is asked for the rows after these.
    const int64_t later_row = rows.first + row_step() + lane_index();
    if (sizeof(T) == 2 && !view.piece_bytes && lane_index() <= kBlockRows && later_row < chain_.m) {
      prefetch_l2(view.data + later_row * view.row_stride);
    }
    load_blocks<T>(input(), kBlockBytes, view, rows);
  }

  __device__ void load_weights() const {
    for_each_strip([&](const Panel& panel, int, int first) {
      const uint32_t blocks = shared + panel.offset + first * kRowBytes;
      load_blocks<T>(blocks, panel.pitch(), panel.weight, {first, panel.rows - first});
    });
  }

  // Waits for everything that the whole block has loaded.
  __device__ void finish_loading() const {
    wait_for_blocks();
    for_each_strip([&](const Panel& panel, int p, int first) {
      Product<T>::template prepare<S::kSpans>(panel, shared + panel.offset, first, scales(p));
    });
    publish_weights();
    __syncthreads();
  }

  // Copies a vector of `cols` values to shared memory, as float32.
  __device__ void load_vector(uint32_t target, const Vector& vector, int cols, float absent) const {
    float values[S::kSpans];
    unrolled<S::kSpans>([&](int s) { values[s] = absent; });
    const auto load = [&](auto type) {
      const auto* data = static_cast<const decltype(type)*>(vector.data);
      unrolled<S::kSpans>(
          [&](int s) { values[s] = to_float(data[min(s * kSpan + int(lane_index()), cols - 1) * vector.stride]); });
    };
    if (vector.data) vector.dtype == DType::kFloat32 ? load(float{}) : load(T{});
    unrolled<S::kSpans>([&](int s) { shared_at<float>(target + 4 * (s * kSpan + lane_index())) = values[s]; });
  }

  // acc = a @ panel number p + addend(s).
  template <bool kTransposed, typename Addend>
  __device__ __forceinline__ void multiply(Tile<float, S::kSpans>& acc, const Tile<T, S::kSpans>& a, int p,
                                           Addend addend) const {
    const Panel& panel = chain_.panels[p];
    Product<T>::template multiply<kTransposed>(acc, a, panel, shared + panel.offset, scales(p), addend);
  }

  uint32_t shared, staging;
  int warp;

 private:
  __device__ uint32_t row_step() const { return gridDim.x * warps() * kBlockRows; }
  __device__ uint32_t scales(int p) const { return shared + chain_.scales_offset + p * S::kScaleBytes; }

  // Calls body(panel, its index, first row) for this warp's share of the panels' strips of 16 rows. The first warps
  // come last, since they have rows to load too.
  template <typename Body>
  __device__ __forceinline__ void for_each_strip(Body body) const {
    constexpr uint32_t kStrips = S::kWidth / kBlockRows;
#pragma unroll 1
    for (uint32_t slot = warps() - 1 - warp; slot < chain_.panel_count * kStrips; slot += warps()) {
      const int p = slot / kStrips, first = slot % kStrips * kBlockRows;
      if (first / kSpan * kSpan < chain_.panels[p].rows) body(chain_.panels[p], p, first);
    }
  }

  const Chain& chain_;
  int64_t first_row_;
};

// Columns [first, first + cols) of a matrix.
inline View view_of(const Matrix& matrix, int first, int cols) {
  const int size = size_of(matrix.dtype);
  const int64_t row_stride = matrix.row_stride * size, col_stride = matrix.col_stride * size;
  char* data = static_cast<char*>(matrix.data) + first * col_stride;
  const uintptr_t bits = matrix.col_stride == 1 ? reinterpret_cast<uintptr_t>(data) | row_stride | cols * size : 1;
  return {data, row_stride, col_stride, cols, bits % 16 == 0 ? 16 : bits % 4 == 0 ? 4 : 0};
}

inline Matrix dense(void* data, int cols, DType dtype) { return {data, 0, cols, 1, dtype}; }

inline int widest_layer(const Mlp& mlp) {
  return std::max_element(mlp.layers, mlp.layers + mlp.depth, [](auto& a, auto& b) { return a.n < b.n; })->n;
}

// The most shared memory that a block may have; 0 if the card cannot be asked.
inline int shared_limit_of(int device) {
  int bytes = 0;
  return status_of(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device)) ? 0 : bytes;
}

// Lays out shared memory for a run of layers, and launches its kernel.
template <typename S>
class ChainLaunch {
 public:
  using T = typename S::T;

  ChainLaunch(const Launch& launch, Chain& chain, int64_t m, int depth)
      : launch_(launch), shared_limit_(shared_limit_of(launch.device)), chain_(chain) {
    chain.m = m, chain.depth = depth, chain.panel_count = chain.buffers_offset = 0;
  }

  void add_panel(int n, int k, int rows, const View& weight) {
    const Panel& panel = chain_.panels[chain_.panel_count++] = {n, k, chain_.buffers_offset, rows, weight};
    chain_.buffers_offset += panel.pitch() * blocks_of<T>(weight.cols);
  }

  // Gives as many warps as fit a buffer for `input_cols` columns and `own_bytes` of the kernel's `rest`, which starts
  // with `common_bytes`. Returns whether enough of them do.
  bool fit_warps(int input_cols, int common_bytes, int own_bytes) {
    const int scale_bytes = chain_.panel_count * S::kScaleBytes;
    chain_.buffer_bytes = (1 + blocks_of<T>(input_cols)) * kBlockBytes;
    const int room = shared_limit_ - chain_.buffers_offset - scale_bytes - common_bytes;
    warps_ = std::min(room / (chain_.buffer_bytes + own_bytes) / 4 * 4, S::kMostWarps);
    chain_.scales_offset = chain_.buffers_offset + warps_ * chain_.buffer_bytes;
    chain_.rest_offset = chain_.scales_offset + scale_bytes;
    shared_bytes_ = chain_.rest_offset + common_bytes + warps_ * own_bytes;
    // Where warpgroups have several turns, one must compute while another waits.
    return warps_ >= (chain_.depth > 1 && chain_.m > blocks() * kWarpgroupRows ? 8 : 4);
  }

  int blocks() const { return std::min<int64_t>(ceil_div(chain_.m, kWarpgroupRows), launch_.card.multiprocessors); }

  template <auto kKernel, typename Params>
  Status run(const Params& params) const {
    static std::atomic<bool> is_allowed[kMaxDevices];
    if (!is_allowed[launch_.device]) {
      FUSEDOPS_TRY(
          status_of(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit_)));
      is_allowed[launch_.device] = true;
    }
    return launch_early(reinterpret_cast<const void*>(kKernel), launch_, {dim3(blocks()), 32 * warps_, shared_bytes_},
                        &params);
  }

 private:
  const Launch& launch_;
  int shared_limit_, warps_ = 0, shared_bytes_ = 0;
  Chain& chain_;
};

}  // namespace fusedops::mlp
