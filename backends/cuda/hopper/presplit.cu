#include "presplit.cuh"

#include "../../common/epilogue.cuh"
#include "../scheduler.cuh"

namespace fusedops::hopper {
namespace {

constexpr int kThreads = 256;
constexpr int kStripCols = 32;  // a thread block splits this many columns of one record
constexpr int kPerThread = kStripCols * kSplitDepth / kThreads;
// A value this many binades under its column's largest still has a normal float16 as its high part.
constexpr int kRightSpread = kScaledTop + 14;

struct Params {
  Operand source;
  int64_t depth;
  Presplit target;
  Divisor blocks, strips;
  int strips_per_tile;
  bool col_dense_left;
};

__global__ void __launch_bounds__(kThreads) presplit_kernel(const __grid_constant__ Params params) {
  __shared__ float strip[kStripCols][kSplitDepth + 1];
  const Operand& source = params.source;
  uint32_t block = blockIdx.x;
  uint32_t strip_index = params.blocks.take(block);
  const uint32_t batch = params.strips.take(strip_index);
  const int col_tile = strip_index / params.strips_per_tile;
  const int first_in_tile = strip_index % params.strips_per_tile * kStripCols;
  // A gated tile is half gate columns, then the same columns of the up matrix.
  const int own_cols = source.up ? params.target.cols / 2 : params.target.cols;
  const int64_t first_col = int64_t{col_tile} * own_cols + first_in_tile % own_cols, first_depth = block * kSplitDepth;

  // Lanes run along the source's dense axis.
  const bool col_dense = is_col_dense(source.layout);
  int col = col_dense ? threadIdx.x % kStripCols : threadIdx.x / kSplitDepth;
  const int depth = col_dense ? threadIdx.x / kStripCols : threadIdx.x % kSplitDepth;
  const int col_step = col_dense ? 0 : kThreads / kSplitDepth, depth_step = col_dense ? kThreads / kStripCols : 0;
  const float* first = static_cast<const float*>(first_in_tile < own_cols ? source.data : source.up) +
                       offset_of(source, batch, first_col + col, first_depth + depth);
  const int64_t stride = offset_of(source, 0, col_step, depth_step);
  const int cols_left = min(source.extent - first_col, int64_t{kStripCols}) - col;
  const int depth_left = min(params.depth - first_depth, int64_t{kSplitDepth}) - depth;
  const auto inside = [&](int i) { return i * col_step < cols_left && i * depth_step < depth_left; };
  if (threadIdx.x % 8 < kPerThread && inside(threadIdx.x % 8)) prefetch_l2(first + threadIdx.x % 8 * stride);
  await_previous_kernel();
  admit_next_kernel();
  float v[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) v[i] = inside(i) ? first[i * stride] : 0.0f;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) strip[col + i * col_step][depth + i * depth_step] = v[i];
  __syncthreads();

  // Now eight lanes share a column, eight slots each.
  col = threadIdx.x / 8;
  const int first_slot = threadIdx.x % 8 * kPerThread;
  Magnitudes magnitudes;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    magnitudes.include(v[i] = strip[col][depth_in_slot(first_slot + i, params.col_dense_left)]);
  }
  magnitudes.share_largest<8>();
  const int top = magnitudes.top_exponent();
  const bool lossy = magnitudes.any_extreme() || magnitudes.any_below(top - kRightSpread);
  const bool raw = __ballot_sync(kWholeWarp, lossy) >> (threadIdx.x % 32 & ~7) & 0xff;
  const float gain = power_of_two(kScaledTop - top);
  alignas(16) uint32_t high[4], low[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float x = v[2 * i], y = v[2 * i + 1];
    high[i] = pack<__half>(x * gain, y * gain);
    const float2 kept = unpack_float16(high[i]);
    low[i] = pack<__half>((x * gain - kept.x) * kLowGain, (y * gain - kept.y) * kLowGain);
    if (raw) {
      high[i] = __byte_perm(__float_as_uint(x), __float_as_uint(y), 0x7632);
      low[i] = __byte_perm(__float_as_uint(x), __float_as_uint(y), 0x5410);
    }
  }
  col += first_in_tile;
  if (col >= params.target.cols) return;
  uint8_t* record = params.target.record(batch, col_tile, block);
  const int plane_bytes = params.target.cols * 128, offset = swizzled(col, first_slot * 2);
  *reinterpret_cast<uint4*>(record + offset) = reinterpret_cast<const uint4&>(high);
  *reinterpret_cast<uint4*>(record + plane_bytes + offset) = reinterpret_cast<const uint4&>(low);
  if (first_slot == 0) {
    reinterpret_cast<float*>(record + 2 * plane_bytes)[col] = raw ? 0.0f : power_of_two(top - kScaledTop);
  }
}

}  // namespace

Status presplit(const Launch& launch, const Job& job, int tile_cols, Presplit& result) {
  const Operand& source = job.right;
  result = {nullptr, tile_cols, static_cast<int>(ceil_div(source.extent, source.up ? tile_cols / 2 : tile_cols)),
            static_cast<int>(ceil_div(job.depth, kSplitDepth)), source.count > 1};
  const int64_t records = source.count * result.col_tiles * result.blocks;
  void* memory;
  FUSEDOPS_TRY(launch.scratch(records * result.record_bytes(), memory));
  result.records = static_cast<uint8_t*>(memory);
  const int strips_per_tile = ceil_div(tile_cols, kStripCols);
  const Params params{source,
                      job.depth,
                      result,
                      Divisor::of(result.blocks),
                      Divisor::of(result.col_tiles * strips_per_tile),
                      strips_per_tile,
                      job.left.layout == Layout::kCol};
  return launch_kernel<presplit_kernel>(launch, {static_cast<unsigned>(records * strips_per_tile), kThreads}, params);
}

}  // namespace fusedops::hopper
