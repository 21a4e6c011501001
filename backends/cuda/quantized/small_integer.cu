// int4 and int8 weights against a few rows, where a Hopper kernel's start and its join of K take a quarter of the time.
// As in portable/small.cuh, each warp takes a share of K through stages of its own, and there is one barrier in all.
// mma.sync holds its A operand as wgmma does, so the codes are already in the order of the threads.
#include "../finish.cuh"
#include "decode.cuh"
#include "launchers.h"

namespace fusedops::hopper {
namespace {

constexpr int kTokens = 16;  // rows of a in a tile

struct Params {
  const uint8_t *codes, *scales;
  int64_t strip_code_bytes, strip_scale_bytes;
  const void* tokens;
  int64_t token_stride;
  int token_count, k, group_shift;
  Job job;  // swapped: the weight's columns are its rows
};

// A stage holds one unit of the format (docs/llm.md): 16 bytes of codes for each lane and each 16 columns.
template <int kIndex, int kBits, int kGroups>
struct Shape {
  static constexpr KernelSpec kSpec = kKernels[kIndex];
  static constexpr int kColumns = kSpec.rows, kQuarters = kColumns / 16, kWarps = kSpec.buffers, kStages = kSpec.stages;
  static constexpr int kUnitK = 256 / kBits, kSteps = kUnitK / 16, kUnitBytes = 2048;
  static_assert(kSpec.cols == kTokens && kSpec.k_bytes == 128 * kWarps);

  struct Stage {
    uint4 tokens[kTokens * kUnitK / 8];
    uint4 codes[kQuarters][32];
    uint2 groups[kGroups][kQuarters][8];
  };
  union Warp {
    Stage stages[kStages];
    float sums[kTokens][kColumns + 4];
  };

  // Of the 16 bytes of a token that start at 8 * `vector` of K, swizzled against bank conflicts.
  static __device__ int token_slot(int token, int vector) {
    const int plain = token * kUnitK / 8 + vector;
    return plain ^ plain / 8 % (kUnitK / 8);
  }
};

template <typename T, int kIndex, int kBits, int kGroups>
class WarpProduct {
  using S = Shape<kIndex, kBits, kGroups>;
  static constexpr int kVectors = S::kUnitK / 8, kTokenStep = 32 / kVectors;

 public:
  __device__ __forceinline__ WarpProduct(const Params& params, uint32_t column, uint32_t token, int warp)
      : params_(params), k_(warp * S::kUnitK), tokens_left_(params.token_count - token - lane() / kVectors) {
    const uint32_t strip = column / PackedSizes::kIntegerStrip, quarter = column % PackedSizes::kIntegerStrip / 16;
    codes_ = params.codes + strip * params.strip_code_bytes + (warp * S::kUnitBytes + quarter * 512 + lane() * 16);
    scales_ =
        params.scales + strip * params.strip_scale_bytes +
        (lane() / (4 * S::kQuarters) * PackedSizes::kGroupBytes + quarter * 64 + lane() % (4 * S::kQuarters) * 16);
    tokens_ = static_cast<const T*>(params.tokens) + (token + lane() / kVectors) * params.token_stride +
              lane() % kVectors * 8;
  }

  // Starts on the warp's next unit, if there is one.
  __device__ __forceinline__ void fill(typename S::Stage& stage) {
    if (k_ < params_.k) {
#pragma unroll
      for (int i = 0; i < S::kQuarters; ++i) cp_async<16>(&stage.codes[i][lane()], codes_ + i * 512, 16);
      if (lane() < 4 * S::kQuarters * kGroups) {
        const int64_t group = k_ >> params_.group_shift;
        cp_async<16>(reinterpret_cast<uint4*>(stage.groups) + lane(), scales_ + group * PackedSizes::kGroupBytes, 16);
      }
      const int bytes = 2 * min(max(params_.k - k_ - lane() % kVectors * 8, 0), 8);
#pragma unroll
      for (int token = 0; token < kTokens; token += kTokenStep) {
        cp_async<16>(&stage.tokens[S::token_slot(token + lane() / kVectors, lane() % kVectors)],
                     tokens_ + token * params_.token_stride + k_, token < tokens_left_ ? bytes : 0);
      }
      k_ += S::kWarps * S::kUnitK, codes_ += S::kWarps * S::kUnitBytes;
    }
    cp_async_commit();
  }

  __device__ __forceinline__ void multiply(const typename S::Stage& stage) {
    uint32_t b[S::kSteps][4];
#pragma unroll
    for (int step = 0; step < S::kSteps; ++step) {
      ldmatrix(b[step], &stage.tokens[S::token_slot(lane() / 16 * 8 + lane() % 8, 2 * step + lane() / 8 % 2)], false);
    }
#pragma unroll
    for (int i = 0; i < S::kQuarters; ++i) {
      const uint4 codes = stage.codes[i][lane()];
      const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Decoder<T, kBits> decoder(stage.groups[group][i][lane() / 4]);
#pragma unroll
        for (int step = group * S::kSteps / kGroups; step < (group + 1) * S::kSteps / kGroups; ++step) {
          uint32_t a[4];
          decoder.decode(a, &words[step * kBits / 4]);
          mma<T>(acc_[i][0], a, b[step][0], b[step][1]);
          mma<T>(acc_[i][1], a, b[step][2], b[step][3]);
        }
      }
    }
  }

  __device__ __forceinline__ void share(typename S::Warp& own) const {
#pragma unroll
    for (int i = 0; i < 8 * S::kQuarters; ++i) {
      own.sums[i / 4 % 2 * 8 + lane() % 4 * 2 + i % 2][i / 8 * 16 + i / 2 % 2 * 8 + lane() / 4] =
          acc_[i / 8][i / 4 % 2][i % 4];
    }
  }

 private:
  static __device__ int lane() { return threadIdx.x % 32; }

  const Params& params_;
  const uint8_t *codes_, *scales_;
  const T* tokens_;
  int k_;
  const int tokens_left_;
  float acc_[S::kQuarters][2][4] = {};
};

template <typename T, int kIndex, int kBits, int kGroups, typename S = Shape<kIndex, kBits, kGroups>>
__global__ void __launch_bounds__(32 * S::kWarps, blocks_per_sm(S::kSpec))
    small_integer_gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) uint8_t shared[];
  auto* warps = reinterpret_cast<typename S::Warp*>(shared);
  const int warp = threadIdx.x / 32;
  auto& own = warps[warp];
  const uint32_t first_column = blockIdx.x * S::kColumns, first_token = blockIdx.y * kTokens;
  WarpProduct<T, kIndex, kBits, kGroups> product(params, first_column, first_token, warp);
  wait_and_launch_dependents();
#pragma unroll 1
  for (auto& stage : own.stages) product.fill(stage);
  const Job& job = params.job;
  const uint32_t column = first_column + threadIdx.x % S::kColumns;
  VectorBits<1> vector_bits;
  vector_bits.load(job.epilogue, 0, [&](int) { return min(column, uint32_t(job.a.extent) - 1); });
#pragma unroll 1
  for (int k = warp * S::kUnitK, stage = 0; k < params.k; k += S::kWarps * S::kUnitK) {
    cp_async_wait<S::kStages - 1>();
    __syncwarp();
    product.multiply(own.stages[stage]);
    __syncwarp();
    product.fill(own.stages[stage]);
    stage = stage == S::kStages - 1 ? 0 : stage + 1;
  }
  product.share(own);
  BiasAlpha vectors[1];
  vector_bits.decode(job.epilogue, vectors);
  __syncthreads();
  const int tokens = column < job.a.extent ? min(params.token_count - int(first_token), kTokens) : 0;
#pragma unroll 1
  for (int token = threadIdx.x / S::kColumns; token < tokens; token += 32 * S::kWarps / S::kColumns) {
    const int64_t offset = offset_of(job.epilogue.out, 0, column, first_token + token);
    const float gate = job.up_in_memory ? job.up_in_memory[offset] : 1.0f;
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < S::kWarps; ++i) sum += warps[i].sums[token][threadIdx.x % S::kColumns];
    finish_element(job.epilogue, sum, vectors[0], 0, column, first_token + token, gate);
  }
}

template <typename T, int kIndex, int kBits, int kGroups>
Status launch_as(const Launch& launch, const Params& params) {
  using S = Shape<kIndex, kBits, kGroups>;
  const dim3 grid(ceil_div(params.job.a.extent, S::kColumns), ceil_div(params.token_count, kTokens));
  const Geometry geometry{grid, 32 * S::kWarps, S::kWarps * sizeof(typename S::Warp)};
  return launch_kernel<small_integer_gemm<T, kIndex, kBits, kGroups>>(launch, geometry, params);
}

}  // namespace
}  // namespace fusedops::hopper

namespace fusedops {

Status launch_small_integer(const Launch& launch, const Job& job, const Plan& plan, const PackedWeight& weight) {
  using namespace hopper;
  const PackedSizes sizes(weight.encoding, weight.group_size, job.k, job.a.extent);
  const Params params{weight.codes,
                      weight.scales,
                      sizes.code_bytes / sizes.strips,
                      sizes.strip_scale_bytes,
                      job.b.data,
                      job.b.row_stride,
                      int(job.b.extent),
                      int(job.k),
                      weight.group_shift(),
                      job};
  return with_kernel<Family::kSmallInteger>(plan.kernel, [&](auto index) {
    const auto launch_for = [&](auto type) {
      using T = decltype(type);
      constexpr int kIndex = decltype(index)::value;
      if (weight.encoding == Encoding::kInt8) return launch_as<T, kIndex, 8, 1>(launch, params);
      return (weight.group_size == 32 ? launch_as<T, kIndex, 4, 2> : launch_as<T, kIndex, 4, 1>)(launch, params);
    };
    return job.b.dtype == DType::kBFloat16 ? launch_for(__nv_bfloat16{}) : launch_for(__half{});
  });
}

}  // namespace fusedops
