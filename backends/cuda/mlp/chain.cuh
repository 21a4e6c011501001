// What the forward and backward kernels share. A block of threads copies every weight to shared memory once. From then
// on its warpgroups are on their own: each takes 64 rows at a time through all the layers, with no barrier.
#pragma once

#include "../../common/epilogue.cuh"
#include "../../common/launch.cuh"
#include "float_product.cuh"
#include "launchers.h"

namespace fusedops::mlp {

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
  uint32_t turns, warpgroups;  // a turn is 64 rows, and the grid has this many warpgroups to take them
  int last_rows;               // in the last turn
  int depth, panel_count;
  int buffers_offset, buffer_bytes;  // of the first warp's blocks, which start with its input
  int staging_offset;                // of the one among them that results go through
  int scales_offset, rest_offset;
  Panel panels[kMaxPanels];  // in the order of use
};

// A value that the compiler must keep in a register, since it cannot work it out again from the thread's index.
__device__ __forceinline__ uint32_t kept(uint32_t value) { return __shfl_xor_sync(kWholeWarp, value, 0); }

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
    input_ = shared + chain.buffers_offset + warp * chain.buffer_bytes;
    input_place = kept(input_ + place_of_thread<T>());
    first_col_ = kept(shared + 4 * col_of(0));
    // Neighbouring rows go to different blocks, so that few of them still reach many multiprocessors.
    turn_ = blockIdx.x + gridDim.x * (warp / 4);
  }

  // Whether this warp's warpgroup has rows left.
  __device__ bool has_rows() const { return turn_ < chain_.turns; }
  __device__ Rows rows() const {
    const int row = warp % 4 * kBlockRows;
    return {int64_t{turn_} * kWarpgroupRows + row,
            turn_ + 1 < chain_.turns ? kBlockRows : min(chain_.last_rows - row, kBlockRows)};
  }
  __device__ void advance() { turn_ += chain_.warpgroups; }
  __device__ int warps() const { return blockDim.x / 32; }

  __device__ uint32_t staging() const { return input_ + chain_.staging_offset; }
  __device__ uint32_t rest() const { return shared + chain_.rest_offset; }
  // The kernel's `rest` starts with vectors. This is the address that broadcast() takes.
  __device__ uint32_t vector(int index) const { return first_col_ + chain_.rest_offset + index * S::kVectorBytes; }

  __device__ void load_input(const View& view, Rows rows) const {
    is_flat(view, rows) ? load_flat<T>(input_, view, rows.first) : load_blocks<T, 4>(input_, kBlockBytes, view, rows);
  }

  // Waits for the input, and reads its first `spans` spans.
  __device__ __forceinline__ void read_input(Tile<T, S::kSpans>& tile, const View& view, Rows rows, int spans) const {
    wait_for_blocks();
    is_flat(view, rows) ? read_flat_tile(tile, input_, view.cols) : read_tile(tile, input_place, spans);
  }

  // Returns when the whole block's weights and vectors are ready, and the first rows of `input` on their way.
  // `load_vector(index)` is called for 0 <= index < vector_count, by some warp.
  template <typename LoadVector>
  __device__ __forceinline__ void start(const View& input, int vector_count, LoadVector load_vector) const {
    wait_and_launch_dependents();
    for_each_strip([&](const Panel& panel, int, int first) {
      load_blocks<T, 16>(shared + panel.offset + first * kRowBytes, panel.pitch, panel.weight,
                         {first, panel.rows - first});
    });
    cp_async_commit();
#pragma unroll 1
    for (int index = warp; index < vector_count; index += warps()) load_vector(index);
    // Last, or the whole block would wait for vectors that are queued behind it.
    if (has_rows()) load_input(input, rows());
    cp_async_commit();
    cp_async_wait<1>();
    __syncwarp();
    for_each_strip([&](const Panel& panel, int p, int first) {
      Product<T>::template prepare<S::kSpans>(panel, shared + panel.offset, first, scales(p));
    });
    publish_weights();
    __syncthreads();
  }

  // Makes vector number `index` a float32 copy of `cols` values.
  __device__ void load_vector(int index, const Vector& vector, int cols, float absent) const {
    constexpr int kPerLane = S::kWidth / 32;
    float values[kPerLane];
    unrolled<kPerLane>([&](int i) { values[i] = absent; });
    const auto load = [&](auto type) {
      const auto* data = static_cast<const decltype(type)*>(vector.data);
      unrolled<kPerLane>(
          [&](int i) { values[i] = to_float(data[min(32 * i + int(lane_index()), cols - 1) * vector.stride]); });
    };
    if (vector.data) vector.dtype == DType::kFloat32 ? load(float{}) : load(T{});
    const uint32_t target = rest() + index * S::kVectorBytes + 4 * lane_index();
    unrolled<kPerLane>([&](int i) { shared_at<float>(target + 4 * 32 * i) = values[i]; });
  }

  // acc = a @ panel number p + addend(s).
  template <bool kTransposed, typename Addend>
  __device__ __forceinline__ void multiply(Tile<float, S::kSpans>& acc, const Tile<T, S::kSpans>& a, int p,
                                           Addend addend, bool accumulates = false) const {
    const Panel& panel = chain_.panels[p];
    Product<T>::template multiply<kTransposed>(acc, a, panel, shared + panel.offset, scales(p), addend, accumulates);
  }

  uint32_t shared;
  uint32_t input_place;  // this thread's, in the first block of the input
  int warp;

 private:
  __device__ uint32_t scales(int p) const { return first_col_ + chain_.scales_offset + p * S::kScaleBytes; }

  // Calls body(panel, its index, first row) for this warp's share of the panels' strips of 16 rows. The first warps
  // come last, since they have rows to load too.
  template <typename Body>
  __device__ __forceinline__ void for_each_strip(Body body) const {
    constexpr uint32_t kStrips = S::kWidth / kBlockRows;
#pragma unroll 1
    for (uint32_t slot = warps() - 1 - warp; slot < chain_.panel_count * kStrips; slot += warps()) {
      const int p = slot / kStrips, first = slot % kStrips * kBlockRows;
      if (first * kRowBytes < chain_.panels[p].pitch) body(chain_.panels[p], p, first);
    }
  }

  const Chain& chain_;
  uint32_t input_, first_col_, turn_;
};

inline Matrix dense(void* data, int cols, DType dtype) { return {data, 0, cols, 1, dtype}; }

// Lays out shared memory for a run of layers, and launches its kernel.
template <typename S>
class ChainLaunch {
 public:
  using T = typename S::T;

  ChainLaunch(const Launch& launch, Chain& chain, int64_t m, int depth)
      : launch_(launch), shared_limit_(shared_limit_of(launch.device)), chain_(chain) {
    chain.turns = ceil_div(m, kWarpgroupRows), chain.last_rows = (m - 1) % kWarpgroupRows + 1;
    chain.depth = depth, chain.panel_count = chain.buffers_offset = 0;
  }

  void add_panel(int n, int k, int rows, const View& weight) {
    const int pitch = padded_cols(rows) * kRowBytes;
    chain_.panels[chain_.panel_count++] = {spans_of(n), spans_of(k), chain_.buffers_offset, pitch, rows, weight};
    chain_.buffers_offset += pitch * blocks_of<T>(weight.cols);
  }

  // Gives as many warps as fit a buffer for `input_cols` columns and `own_bytes` of the kernel's `rest`, which starts
  // with `common_bytes`. Returns whether enough of them do. Without `has_staging`, results go through that buffer.
  bool fit_warps(int input_cols, bool has_staging, int common_bytes, int own_bytes) {
    const int scale_bytes = chain_.panel_count * S::kScaleBytes;
    chain_.buffer_bytes = (blocks_of<T>(input_cols) + has_staging) * kBlockBytes;
    chain_.staging_offset = has_staging ? chain_.buffer_bytes - kBlockBytes : 0;
    const int room = shared_limit_ - chain_.buffers_offset - scale_bytes - common_bytes;
    warps_ = std::min(room / (chain_.buffer_bytes + own_bytes) / 4 * 4, S::kMostWarps);
    chain_.warpgroups = blocks() * warps_ / 4;
    chain_.scales_offset = chain_.buffers_offset + warps_ * chain_.buffer_bytes;
    chain_.rest_offset = chain_.scales_offset + scale_bytes;
    shared_bytes_ = chain_.rest_offset + common_bytes + warps_ * own_bytes;
    // Where warpgroups have several turns, one must compute while another waits.
    return warps_ >= (chain_.depth > 1 && chain_.turns > uint32_t(blocks()) ? 8 : 4);
  }

  int blocks() const { return std::min<int64_t>(chain_.turns, launch_.card.multiprocessors); }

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
