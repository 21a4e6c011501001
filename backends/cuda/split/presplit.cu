#include "presplit.cuh"

#include "../../common/epilogue.cuh"

namespace fusedops::split {
namespace {

constexpr int kPerThread = 8, kThreadsPerCol = kBlockK / kPerThread;

// A column gives up at most this many binades of its range to have the same scale as the others.
constexpr int kSharedSpread = 8;

// A column is sparse if under this share of its values count: those within so many binades of the largest.
constexpr float kSparseShare = 0.25f;
constexpr int kCountedSpread = 12;

// The next of the tops ..., 2^-4, 2^4, 2^12, ...: normalised activations all get 2^4, and so do zeros.
__device__ __forceinline__ Scale coarse(Scale scale, bool all_zero) {
  constexpr uint32_t kStep = kSharedSpread * Scale::kBinade, kUsual = Scale::kOne + kStep / 2;
  return {all_zero ? kUsual : min(scale.top + (kUsual - scale.top) % kStep, 0x7f800000u)};
}

struct Params {
  Operand source;
  int64_t k;
  Presplit target;
  Divisor blocks, col_tiles;
  bool col_dense_a, follows_repack, cols_are_independent;
};

template <typename Body>
__device__ __forceinline__ void with_constant(bool flag, Body body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

// A thread block writes one record. Its loads pass L1 by, which only a wait for the previous kernel makes current.
template <int kCols>
__global__ void __launch_bounds__(kCols* kThreadsPerCol, 256 / kCols)
    presplit_kernel(const __grid_constant__ Params params) {
  __shared__ float values[kCols][kBlockK + 1];
  __shared__ uint32_t tops[kCols / 4];  // of each warp's columns
  const Operand& source = params.source;
  uint32_t block = blockIdx.x;
  uint32_t col_tile = params.blocks.take(block);
  const uint32_t batch = params.col_tiles.take(col_tile);

  // Lanes run along the source's dense axis. A thread takes neighbours along the other.
  const bool col_dense = is_col_dense(source.layout);
  int col = col_dense ? threadIdx.x % kCols : threadIdx.x / kBlockK * kPerThread;
  const int k = col_dense ? threadIdx.x / kCols * kPerThread : threadIdx.x % kBlockK;
  // A gated tile is half gate columns, then the same columns of the up matrix.
  const int own_cols = source.up ? kCols / 2 : kCols;
  const int64_t first_col = int64_t{col_tile} * own_cols + (col & own_cols - 1), first_k = block * kBlockK + k;
  const float* first = static_cast<const float*>(col < own_cols ? source.data : source.up) +
                       offset_of(source, batch, first_col, first_k);
  const int64_t stride = col_dense ? source.col_stride : source.row_stride;
  const int cols_left = source.extent - first_col, k_remaining = params.k - first_k;
  const int valid = min(cols_left, k_remaining) <= 0 ? 0 : col_dense ? k_remaining : cols_left;
  if (threadIdx.x % kPerThread < valid) prefetch_l2(first + threadIdx.x % kPerThread * stride);
  if (!params.follows_repack) griddepcontrol_wait();
  griddepcontrol_launch_dependents();  // the product can set up and load A beside this
  float v[kPerThread];
  if (valid >= kPerThread) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i, first += stride) v[i] = __ldcg(first);
  } else {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i, first += stride) v[i] = i < valid ? __ldcg(first) : 0.0f;
  }
  // With few records a block's instructions are the whole time, so each layout has its own, with constant offsets.
  with_constant(col_dense, [&](auto along_k) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i)
      static_cast<volatile float*>(&values[col][k])[along_k ? i : i * (kBlockK + 1)] = v[i];
  });
  __syncthreads();

  // Now neighbouring lanes share a column, eight slots each.
  col = threadIdx.x / kThreadsPerCol;
  const int first_slot = threadIdx.x % kThreadsPerCol * kPerThread;
  with_constant(params.col_dense_a, [&](auto col_dense_a) {
    const volatile float* own = values[col] + k_in_slot(first_slot, col_dense_a);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) v[i] = own[k_in_slot(i, col_dense_a)];
  });
  float largest = 0.0f, norm = 0.0f, counted = 0.0f;
  Smallest<kThreadsPerCol> smallest;
#pragma unroll
  for (const float value : v) {
    largest = fmaxf(largest, fabsf(value)), norm += fabsf(value);
    smallest.include(value);
  }
#pragma unroll
  for (int step = 1; step < kThreadsPerCol; step *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, step));
    norm += __shfl_xor_sync(kWholeWarp, norm, step);
  }
#pragma unroll
  for (const float value : v) counted += fabsf(value) > largest / (1 << kCountedSpread);
#pragma unroll
  for (int step = 1; step < kThreadsPerCol; step *= 2) counted += __shfl_xor_sync(kWholeWarp, counted, step);
  const float count = min(params.k - block * kBlockK, int64_t{kBlockK});
  const auto is_lossy = [&](Scale scale) { return smallest.is_below(scale.binades_down(kCol.spread)); };
  Scale scale = Scale::of(__float_as_uint(largest));
  // Bands of A would not save a column that is lossy itself.
  const bool sparse = !is_lossy(scale) & norm > 0.0f & counted < kSparseShare * count;
  if (const Scale rounded = coarse(scale, norm == 0.0f); params.cols_are_independent & !is_lossy(rounded))
    scale = rounded;
  const uint32_t warp_top = __reduce_max_sync(kWholeWarp, scale.top);
  if (threadIdx.x % 32 == 0) tops[threadIdx.x / 32] = warp_top;
  const bool any_sparse = __syncthreads_or(sparse && !params.cols_are_independent);
  const Scale common{__reduce_max_sync(kWholeWarp, tops[threadIdx.x % (kCols / 4)])};
  const bool is_near = scale.top >= common.binades_down(kSharedSpread) || norm == 0.0f;
  if (!params.cols_are_independent & is_near & !is_lossy(common)) scale = common;
  if (norm > 0.99f && largest != 1.0f) norm = fmaxf(norm, 1.001f);  // only a lone 1 may look like a selection
  const ColumnNote note(scale, norm, is_lossy(scale), __syncthreads_and(scale.top == common.top), any_sparse);

  alignas(16) uint32_t high[4], low[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) split_pair(v[2 * i], v[2 * i + 1], scale.gain(), high[i], low[i], kLowGain);
  uint8_t* record = params.target.record(batch, col_tile, block);
  const int plane_bytes = kCols * 128, offset = in_slab(col, first_slot * 2);
  *reinterpret_cast<uint4*>(record + offset) = reinterpret_cast<const uint4&>(high);
  *reinterpret_cast<uint4*>(record + plane_bytes + offset) = reinterpret_cast<const uint4&>(low);
  if (first_slot == 0) reinterpret_cast<ColumnNote*>(record + 2 * plane_bytes)[col] = note;
  griddepcontrol_wait();  // the product waits for this kernel alone
}

}  // namespace

Status presplit(const Launch& launch, const Job& job, const Plan& plan, Presplit& result) {
  const int tile_cols = kKernels[plan.kernel].cols;
  const Operand& source = job.b;
  result = {nullptr, tile_cols, static_cast<int>(ceil_div(source.extent, source.up ? tile_cols / 2 : tile_cols)),
            static_cast<int>(ceil_div(job.k, kBlockK)), source.count > 1};
  const int64_t records = source.count * result.col_tiles * result.blocks;
  void* memory;
  FUSEDOPS_TRY(launch.scratch(records * result.record_bytes(), memory));
  result.records = static_cast<uint8_t*>(memory);
  const Params params{source, job.k, result, Divisor::of(result.blocks), Divisor::of(result.col_tiles),
                      is_col_dense(job.a.layout), job.follows_repack,
                      // Swapped, B's columns are the caller's rows, which must not affect each other.
                      /*cols_are_independent=*/plan.swap != 0};
  // Unused shared memory keeps a few large blocks from crowding on to the first multiprocessor that comes free.
  const int spacer = tile_cols == 128 && records <= launch.card.multiprocessors ? 96 << 10 : 0;
  Geometry geometry{static_cast<unsigned>(records), tile_cols * kThreadsPerCol, spacer};
  if (tile_cols == 16) return launch_kernel<presplit_kernel<16>>(launch, geometry, params);
  if (tile_cols == 32) return launch_kernel<presplit_kernel<32>>(launch, geometry, params);
  if (tile_cols == 64) return launch_kernel<presplit_kernel<64>>(launch, geometry, params);
  return launch_kernel<presplit_kernel<128>>(launch, geometry, params);
}

}  // namespace fusedops::split
