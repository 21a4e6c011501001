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
  bool is_prelu;   // see Finish
  Job job;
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

// The wait takes 0.2 us, and the assembler would put it first. A condition that always holds keeps it after the work of
// finding these addresses.
__device__ __forceinline__ void wait_once_known(const void* a, const void* b) {
  if ((reinterpret_cast<uintptr_t>(a) | reinterpret_cast<uintptr_t>(b)) != 1) griddepcontrol_wait();
  griddepcontrol_launch_dependents();
}

// A thread finishes one column of every few rows.
template <typename S>
class SmallEpilogue {
  using T = typename S::T;
  static constexpr int kDown = S::kPipelines * S::kThreads / S::kCols, kTurns = S::kRows / kDown;

 public:
  // Bias and alpha load while the products run.
  __device__ __forceinline__ explicit SmallEpilogue(const Job& job)
      : job_(job),
        row_(blockIdx.y * S::kRows + threadIdx.x / S::kCols),
        col_(blockIdx.z * S::kCols + threadIdx.x % S::kCols),
        rows_(col_ < uint32_t(job.b.extent) ? int(job.a.extent) - row_ : 0),
        bias_(load(job.epilogue.bias)),
        alpha_(load(job.epilogue.alpha)) {
    const Matrix& out = job.epilogue.out;
    offset_ = blockIdx.x * out.batch_stride + row_ * out.row_stride + col_;
    asm volatile("" : "+l"(offset_));  // now, while the warp would only wait
  }

  // Each warp's sums lie `pitch` bytes after those of the one before.
  __device__ __forceinline__ void run(bool is_prelu, const uint8_t* sums, int pitch) const {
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
    if (rarely(!is_prelu)) return finish_generally(vectors, join);
    const auto store_as = [&](auto type) {
      auto* target = static_cast<decltype(type)*>(epilogue.out.data) + offset_;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn, target += kDown * epilogue.out.row_stride) {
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

  __device__ __forceinline__ Loaded load(const Vector& vector) const {
    const bool wanted = vector.data && rows_ > 0;
    const int64_t index = blockIdx.x * vector.batch_stride + col_ * vector.stride;
    Loaded loaded{load_if(wanted && is_float32(vector), static_cast<const float*>(vector.data) + index)};
    if constexpr (sizeof(T) == 2)
      loaded.narrow = load_if(wanted && !is_float32(vector), static_cast<const T*>(vector.data) + index);
    return loaded;
  }

  static __device__ float decode(Loaded loaded, const Vector& vector, float absent) {
    return !vector.data ? absent : is_float32(vector) ? loaded.wide : to_float(loaded.narrow);
  }

  template <typename Join>
  __device__ __forceinline__ void finish_generally(BiasAlpha vectors, Join join) const {
    constexpr int kAtOnce = std::min(kTurns, 4);
#pragma unroll 1
    for (int turn = 0; turn < kTurns && turn * kDown < rows_; turn += kAtOnce) {
      const Patch<1, 0, kAtOnce, kDown, 1> patch{blockIdx.x, row_ + turn * kDown, col_, rows_ - turn * kDown, 1};
      float v[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) v[i] = join(turn + i);
      const auto for_each_bias_alpha = [&](auto body) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) body(i, vectors);
      };
      finish_values</*kMayGate=*/false>(
          job_, patch, v, /*padding=*/false, for_each_bias_alpha, [](auto&) {},
          [&](const auto& values, int part) { patch.store(job_, values, part); });
    }
  }

  const Job& job_;
  const uint32_t row_, col_;
  const int rows_;  // that exist from the thread's first on
  const Loaded bias_, alpha_;
  int64_t offset_;
};

// A warp's shared memory holds its two stages, and then its sums.
template <typename S>
constexpr int kWarpBytes = std::max<int>(2 * (S::kABytes + S::kBBytes), sizeof(typename S::Sums));

template <typename S, typename Math, bool kAColDense, bool kBColDense>
__global__ void __launch_bounds__(S::kPipelines* S::kThreads, S::kBlocksPerSm)
    small_gemm(const __grid_constant__ SmallParams params) {
  constexpr int kStageBytes = S::kABytes + S::kBBytes;
  static_assert(S::kStages == 2 && S::kPassRows == S::kRows && kWarpBytes<S> % 128 == 0);
  extern __shared__ __align__(128) uint8_t shared[];
  const Job& job = params.job;
  const Operand a = oriented<kAColDense>(job.a), b = oriented<kBColDense>(job.b);
  const uint32_t warp = S::kPipelines > 1 ? threadIdx.x / 32 : 0, first_k = warp * params.warp_k;
  int remaining =
      min(min(int(job.k) - int(blockIdx.x * params.slice_step), params.slice_k) - int(first_k), params.warp_k);
  TileLoader<S, S::kRows, /*kMayGate=*/false> a_loader(a, blockIdx.x, blockIdx.y * S::kRows, uint32_t(a.extent),
                                                       first_k);
  TileLoader<S, S::kCols, /*kMayGate=*/false> b_loader(b, blockIdx.x, blockIdx.z * S::kCols, uint32_t(b.extent),
                                                       first_k);
  uint32_t stage = warp * kWarpBytes<S>, other = stage + kStageBytes;
  const auto fill = [&](uint32_t target, int valid_k) {
    a_loader.load(shared + target, valid_k), b_loader.load(shared + target + S::kABytes, valid_k);
  };
  wait_once_known(a_loader.source(), b_loader.source());
  fill(stage, remaining);
  cp_async_commit();
  const SmallEpilogue<S> epilogue(job);
  Math math;
#pragma unroll 1
  do {
    if (remaining > S::kBlockK) fill(other, remaining - S::kBlockK);
    cp_async_commit();
    cp_async_wait<1>();
    __syncwarp();
    math.template multiply_block<kAColDense, kBColDense>(shared + stage, min(remaining, S::kBlockK));
    __syncwarp();
    const uint32_t used = stage;
    stage = other, other = used;
  } while ((remaining -= S::kBlockK) > 0);
  math.share(*reinterpret_cast<typename S::Sums*>(shared + warp * kWarpBytes<S>), a, b);
  __syncthreads();
  epilogue.run(params.is_prelu, shared, kWarpBytes<S>);
}

template <template <typename> class MathOf, typename T, Family kFamily>
Status launch_small(const Launch& launch, const Job& job, const Plan& plan) {
  return with_kernel<kFamily>(plan.kernel, [&](auto index) {
    using S = Shape<T, decltype(index)::value>;
    // Every range of K starts on a whole vector.
    const auto share_of = [](int64_t k, int parts) { return int(ceil_div(k, 8 * parts) * 8); };
    const int slice_k = share_of(job.k, plan.slices);
    SmallParams params{share_of(slice_k, S::kPipelines), slice_k, plan.slices > 1 ? slice_k : 0,
                       finish_for(job) != Finish::kGeneral, job};
    for (Operand* operand : {&params.job.a, &params.job.b}) {
      prepare_for_loader<S>(*operand, job.k);
      if (plan.slices > 1) operand->batch_stride = slice_k * operand->col_stride;
    }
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
