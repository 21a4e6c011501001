// The kernel for small problems, whose time is the number of instructions that one warp runs. Each warp takes a range
// of K through stages of its own, so there is one barrier in all, and each pair of orientations has its own kernel.
#pragma once

#include "../launch.h"
#include "epilogue.cuh"
#include "tile_loader.cuh"

namespace fusedops::portable {

// The grid's x counts matrices, y rows and z columns. The slices of one matrix's K count as a batch.
struct SmallParams {
  int warp_k, slice_k;
  int slice_step;  // slice_k, or 0 for a true batch
  Finish finish;
  bool a_via_l1, b_via_l1;
  Job job;
};

struct SmallTile {
  uint32_t batch, b_batch;  // of A and the result; of B, bias and alpha
  uint32_t row, row_end, col;
};

// A copy from which the compiler can tell the orientation.
template <bool kColDense>
__device__ __forceinline__ Operand oriented(Operand operand) {
  constexpr Layout kAligned = kColDense ? Layout::kCol : Layout::kRow;
  constexpr Layout kUnaligned = kColDense ? Layout::kColUnaligned : Layout::kRowUnaligned;
  operand.layout = is_aligned(operand.layout) ? kAligned : kUnaligned;
  (kColDense ? operand.row_stride : operand.col_stride) = 1;
  return operand;
}

// A thread finishes one column of every few rows.
template <typename S>
class SmallEpilogue {
  using T = typename S::T;
  static constexpr int kDown = S::kPipelines * S::kThreads / S::kCols, kTurns = S::kRows / kDown;

 public:
  // Bias and alpha load while the products run.
  __device__ __forceinline__ SmallEpilogue(const Job& job, const SmallTile& tile)
      : job_(job),
        batch_(tile.batch),
        row_(tile.row + threadIdx.x / S::kCols),
        col_(tile.col + threadIdx.x % S::kCols),
        rows_(col_ < uint32_t(job.b.extent) ? tile.row_end - row_ : 0),
        bias_(load(job.epilogue.bias, tile.b_batch)),
        alpha_(load(job.epilogue.alpha, tile.b_batch)) {
    const Matrix& out = job.epilogue.out;
    offset_ = batch_ * out.batch_stride + row_ * out.row_stride + col_;
    asm volatile("" : "+l"(offset_));  // now, while the warp would only wait
  }

  // The tile's last `rows` are not stored after all.
  __device__ void leave_out(int rows) { rows_ -= rows; }

  // Each warp's sums lie `pitch` bytes after those of the one before.
  __device__ __forceinline__ void run(Finish finish, bool padding, const uint8_t* sums, int pitch) const {
    const Epilogue& epilogue = job_.epilogue;
    const BiasAlpha vectors{decode(bias_, epilogue.bias, kNoBias), decode(alpha_, epilogue.alpha, epilogue.slope)};
    const auto join = [&](int turn) {
      float total = 0.0f;
#pragma unroll
      for (int i = 0; i < S::kPipelines * S::kKSlices; ++i) {
        const auto& of_warp = *reinterpret_cast<const typename S::Sums*>(sums + i / S::kKSlices * pitch);
        const float part = of_warp[i % S::kKSlices][threadIdx.x / S::kCols + turn * kDown][threadIdx.x % S::kCols];
        total = i ? total + part : part;
      }
      return total;
    };
    if (rarely(finish == Finish::kGeneral || padding)) return finish_generally(vectors, padding, join);
    const auto store_as = [&](auto type) {
      auto* target = static_cast<decltype(type)*>(epilogue.out.data) + offset_;
      if constexpr (S::kPipelines == 1) {
        if (finish == Finish::kVectors) return store_quads(target, vectors, sums);
      }
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn, target += kDown * epilogue.out.row_stride) {
        if (S::kPipelines == 1 && turn > 0 && turn % 8 == 0 && turn >= rows_) break;
        const float z = scale_and_bias(epilogue, join(turn), vectors);
        store_if(turn * kDown < rows_, target, activate<Activation::kPRelu>(z, vectors.slope));
      }
    };
    sizeof(T) == 4 || epilogue.out.dtype == DType::kFloat32 ? store_as(float{}) : store_as(T{});
  }

 private:
  // A vector is float32 or of the inputs' type.
  static __device__ bool is_float32(const Vector& vector) { return sizeof(T) == 4 || vector.dtype == DType::kFloat32; }

  struct Loaded {
    float wide;
    T narrow;
  };

  __device__ __forceinline__ Loaded load(const Vector& vector, uint32_t batch) const {
    const bool wanted = vector.data && rows_ > 0;
    const int64_t index = batch * vector.batch_stride + col_ * vector.stride;
    Loaded loaded{load_if(wanted && is_float32(vector), static_cast<const float*>(vector.data) + index)};
    if constexpr (sizeof(T) == 2)
      loaded.narrow = load_if(wanted && !is_float32(vector), static_cast<const T*>(vector.data) + index);
    return loaded;
  }

  static __device__ float decode(Loaded loaded, const Vector& vector, float absent) {
    return !vector.data ? absent : is_float32(vector) ? loaded.wide : to_float(loaded.narrow);
  }

  // A lone warp has a column in each lane. The lanes trade places, so that each stores four columns of every fourth
  // row.
  template <typename Out>
  __device__ __forceinline__ void store_quads(Out* own_column, BiasAlpha own, const uint8_t* sums) const {
    static_assert(S::kCols == 32 && S::kKSlices == 1);
    const Epilogue& epilogue = job_.epilogue;
    const int lane = threadIdx.x, top = lane / 8, col = lane % 8 * 4;
    const int rows = __shfl_sync(kWholeWarp, rows_, col) - top;
    BiasAlpha vectors[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      vectors[i] = {__shfl_sync(kWholeWarp, own.bias, col + i), __shfl_sync(kWholeWarp, own.slope, col + i)};
    }
    Out* target = own_column + (top * epilogue.out.row_stride + (col - lane));
#pragma unroll
    for (int row = 0; row < S::kRows; row += 4, target += 4 * epilogue.out.row_stride) {
      if (row > 0 && row % 8 == 0 && row >= rows) break;
      const float4 totals =
          reinterpret_cast<const float4&>((*reinterpret_cast<const typename S::Sums*>(sums))[0][top + row][col]);
      float v[] = {totals.x, totals.y, totals.z, totals.w};
      store_prelu(epilogue, v, vectors, row < rows, target);
    }
  }

  template <typename Join>
  __device__ __forceinline__ void finish_generally(BiasAlpha vectors, bool padding, Join join) const {
    constexpr int kAtOnce = std::min(kTurns, 4);
#pragma unroll 1
    for (int turn = 0; turn < kTurns && turn * kDown < rows_; turn += kAtOnce) {
      const Patch<1, 0, kAtOnce, kDown, 1> patch{batch_, row_ + turn * kDown, col_, rows_ - turn * kDown, 1};
      float v[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) v[i] = join(turn + i);
      const auto for_each_bias_alpha = [&](auto body) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) body(i, vectors);
      };
      finish_values</*kMayGate=*/false>(
          job_, patch, v, padding, for_each_bias_alpha, [](auto&) {},
          [&](const auto& values, int part) { patch.store(job_, values, part); });
    }
  }

  const Job& job_;
  const uint32_t batch_, row_, col_;
  int rows_;  // that exist from the thread's first on
  const Loaded bias_, alpha_;
  int64_t offset_;
};

// A warp's shared memory holds its two stages, and then its sums.
template <typename S>
constexpr int kWarpBytes = std::max<int>(2 * (S::kABytes + S::kBBytes), sizeof(typename S::Sums));

// A warp's share of a tile's K.
template <typename S, typename Math, bool kAColDense, bool kBColDense>
class SmallProduct {
  static constexpr int kStageBytes = S::kABytes + S::kBBytes;
  static_assert(S::kStages == 2 && S::kPassRows == S::kRows && kWarpBytes<S> % 128 == 0);

 public:
  // The operands are oriented().
  __device__ __forceinline__ SmallProduct(const Operand& a, const Operand& b, const SmallTile& tile, int k,
                                          const SmallParams& params, uint8_t* shared)
      : params_(params),
        a_(a),
        b_(b),
        shared_(shared),
        remaining_(min(k - int(warp() * params.warp_k), params.warp_k)),
        a_loader_(a_, tile.batch, tile.row, tile.row_end, warp() * params.warp_k),
        b_loader_(b_, tile.b_batch, tile.col, uint32_t(b_.extent), warp() * params.warp_k) {}

  // The wait takes 0.2 us, and the assembler would put it first. A condition that always holds keeps it after the work
  // of finding the addresses.
  __device__ __forceinline__ void wait_for_previous_kernel() const {
    if ((uintptr_t(a_loader_.source()) | uintptr_t(b_loader_.source())) != 1) griddepcontrol_wait();
    griddepcontrol_launch_dependents();
  }

  __device__ __forceinline__ void start() {
    fill(warp() * kWarpBytes<S>, remaining_);
    cp_async_commit();
  }

  // Leaves the warp's sums in place of its stages.
  __device__ __forceinline__ void finish() {
    uint32_t stage = warp() * kWarpBytes<S>, other = stage + kStageBytes;
    Math math;
#pragma unroll 1
    do {
      if (remaining_ > S::kBlockK) fill(other, remaining_ - S::kBlockK);
      cp_async_commit();
      cp_async_wait<1>();
      __syncwarp();
      math.template multiply_block<kAColDense, kBColDense>(shared_ + stage, min(remaining_, S::kBlockK));
      __syncwarp();
      const uint32_t used = stage;
      stage = other, other = used;
    } while ((remaining_ -= S::kBlockK) > 0);
    math.share(*reinterpret_cast<typename S::Sums*>(shared_ + warp() * kWarpBytes<S>), a_, b_);
  }

  // Frees the stages instead.
  __device__ __forceinline__ void abandon() const { cp_async_wait<0>(); }

 private:
  static __device__ uint32_t warp() { return S::kPipelines > 1 ? threadIdx.x / 32 : 0; }

  __device__ __forceinline__ void fill(uint32_t stage, int valid_k) {
    a_loader_.load(shared_ + stage, valid_k, params_.a_via_l1);
    b_loader_.load(shared_ + stage + S::kABytes, valid_k, params_.b_via_l1);
  }

  const SmallParams& params_;
  const Operand &a_, &b_;
  uint8_t* const shared_;
  int remaining_;
  TileLoader<S, S::kRows, /*kMayGate=*/false> a_loader_;
  TileLoader<S, S::kCols, /*kMayGate=*/false> b_loader_;
};

template <typename S, typename Math, bool kAColDense, bool kBColDense>
__global__ void __launch_bounds__(S::kPipelines* S::kThreads, S::kBlocksPerSm)
    small_gemm(const __grid_constant__ SmallParams params) {
  extern __shared__ __align__(128) uint8_t shared[];
  const Job& job = params.job;
  const SmallTile tile{blockIdx.x, blockIdx.x, blockIdx.y * S::kRows, uint32_t(job.a.extent), blockIdx.z * S::kCols};
  const int k = min(int(job.k) - int(blockIdx.x * params.slice_step), params.slice_k);
  const Operand a = oriented<kAColDense>(job.a), b = oriented<kBColDense>(job.b);
  SmallProduct<S, Math, kAColDense, kBColDense> product(a, b, tile, k, params, shared);
  product.wait_for_previous_kernel();
  product.start();
  const SmallEpilogue<S> epilogue(job, tile);
  product.finish();
  __syncthreads();
  epilogue.run(params.finish, /*padding=*/false, shared, kWarpBytes<S>);
}

template <typename S>
SmallParams small_params(const Job& job, const Plan& plan) {
  // Every range of K starts on a whole vector.
  const auto share_of = [](int64_t k, int parts) { return int(ceil_div(k, 8 * parts) * 8); };
  const int slice_k = share_of(job.k, plan.slices);
  const auto via_l1 = [&](const Operand& operand) {
    return operand.count * operand.extent * job.k * int64_t{sizeof(typename S::T)} <= kMaxBytesViaL1;
  };
  SmallParams params{share_of(slice_k, S::kPipelines),
                     slice_k,
                     plan.slices > 1 ? slice_k : 0,
                     finish_for(job),
                     via_l1(job.a),
                     via_l1(job.b),
                     job};
  for (Operand* operand : {&params.job.a, &params.job.b}) {
    prepare_for_loader<S>(*operand, job.k);
    if (plan.slices > 1) operand->batch_stride = slice_k * operand->col_stride;
  }
  return params;
}

template <template <typename> class MathOf, typename T, Family kFamily>
Status launch_small(const Launch& launch, const Job& job, const Plan& plan) {
  return with_kernel<kFamily>(plan.kernel, [&](auto index) {
    using S = Shape<T, decltype(index)::value>;
    const SmallParams params = small_params<S>(job, plan);
    const dim3 grid(job.batch * plan.slices, ceil_div(job.a.extent, S::kRows), ceil_div(job.b.extent, S::kCols));
    const Geometry geometry{grid, S::kPipelines * S::kThreads, S::kPipelines * kWarpBytes<S>};
    const auto launch_for = [&](auto a) {
      return is_col_dense(job.b.layout) ? launch_kernel<small_gemm<S, MathOf<S>, a, true>>(launch, geometry, params)
                                        : launch_kernel<small_gemm<S, MathOf<S>, a, false>>(launch, geometry, params);
    };
    return is_col_dense(job.a.layout) ? launch_for(std::true_type{}) : launch_for(std::false_type{});
  });
}

}  // namespace fusedops::portable
