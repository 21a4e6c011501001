// The portable kernel: cp.async and mma.sync, for sm_80 and newer. It takes any shape, stride and alignment.
// A thread block computes one tile. Its warps form teams that share out each stage's K, which keeps small tiles busy.
#pragma once

#include "../finish.cuh"
#include "../launch.h"
#include "../magnitudes.cuh"
#include "../scheduler.cuh"
#include "tile_loader.cuh"

namespace fusedops::portable {

// About as many blocks as can start before the previous kernel ends; later ones gain nothing from a prefetch.
constexpr int kEarlyBlocks = 256;

struct Params {
  Job job;
  Schedule schedule;
};

template <typename T, int kIndex>
class Block {
  static constexpr KernelSpec kSpec = kKernels[kIndex];

 public:
  static constexpr int kRows = kSpec.rows, kCols = kSpec.cols, kDepth = kSpec.depth / sizeof(T);
  static constexpr int kResidents = residents(kSpec);

 private:
  static constexpr int kStages = kSpec.stages, kTeams = kSpec.teams, kTeamWarps = kThreads / 32 / kTeams;
  static constexpr int kWarpCols = kCols < 32 ? kCols : 32, kWarpRows = kRows * kCols / kWarpCols / kTeamWarps;
  static constexpr int kDown = kWarpRows / 16, kAcross = kWarpCols / 8;  // mma tiles of a warp
  static constexpr int kStepDepth = 32 / sizeof(T), kSteps = kDepth / kStepDepth / kTeams;
  using Left = TileLoader<T, kRows, kDepth>;
  using Right = TileLoader<T, kCols, kDepth>;
  template <typename Sum>
  using Sums = Sum[kDown][kAcross][4];

  struct Stage {
    T left[Left::kElements], right[Right::kElements];
  };
  using TeamSums = float[kTeams][kRows][kCols + 8];

 public:
  static constexpr int kSharedBytes = std::max(sizeof(Stage) * kStages, sizeof(TeamSums));
  static_assert(kSharedBytes <= 99 * 1024, "the most that every card from sm_80 on allows");

  __device__ Block(const Job& job, const Tile& tile, void* shared)
      : job_(job),
        tile_(tile),
        shared_(shared),
        left_(job.left, tile.batch, tile.row, tile.row_end, job.depth),
        right_(job.right, tile.right_batch, tile.col, job.right.extent, job.depth) {}

  __device__ void prefetch() const {
#pragma unroll 1
    for (int block = 0; block < min(tile_.blocks, 2 * kStages); ++block) {
      left_.prefetch(tile_.first_block + block);
      right_.prefetch(tile_.first_block + block);
    }
  }

  __device__ void run() {
    // A thread finishes four neighbouring columns in every few rows. Their terms can load while the products run.
    const int quads_per_row = job_.right.up ? kCols / 8 : kCols / 4, col = threadIdx.x % quads_per_row * 4;
    Quad quad{job_, tile_.out_batch, tile_.row, tile_.col + col};
    quad.load_terms(tile_.right_batch);
    if constexpr (sizeof(T) == 2) {
      multiply_halves();
    } else if (!multiply_split()) {
      multiply_float64();
    }
    __syncthreads();
    const int rows = quad.inside(0) ? min(tile_.row_end - tile_.row, int64_t{kRows}) : 0;
#pragma unroll 1
    for (int row = threadIdx.x / quads_per_row; row < rows; row += kThreads / quads_per_row) {
      quad.row = tile_.row + row;
      if (job_.terms_along_rows) quad.load_terms(tile_.right_batch);
      if (job_.right.up) join_teams(quad.up, row, col + kCols / 2);
      float v[4];
      join_teams(v, row, col);
      finish_values(job_.epilogue, v, tile_.padding, quad);
    }
  }

 private:
  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int team() { return threadIdx.x / 32 / kTeamWarps; }
  static __device__ int warp_row() { return threadIdx.x / 32 % kTeamWarps / (kCols / kWarpCols) * kWarpRows; }
  static __device__ int warp_col() { return threadIdx.x / 32 % (kCols / kWarpCols) * kWarpCols; }
  static __device__ int step_depth(int step) { return (step * kTeams + team()) * kStepDepth; }

  // Runs `multiply` on each stage. Gives up, in every thread alike, once it has returned false in any.
  template <typename Multiply>
  __device__ __forceinline__ bool for_each_stage(Multiply multiply) const {
    Stage* stages = static_cast<Stage*>(shared_);
    bool sound = true;
#pragma unroll 1
    for (int ahead = 0; ahead < tile_.blocks + kStages - 1; ++ahead) {
      const int block = ahead - (kStages - 1);
      if (block >= 0) {
        await_copies<kStages - 2>();
        if (__syncthreads_or(!sound)) break;
      }
      if (ahead < tile_.blocks) {
        left_.load(stages[ahead % kStages].left, tile_.first_block + ahead);
        right_.load(stages[ahead % kStages].right, tile_.first_block + ahead);
      }
      commit_copies();
      if (block >= 0) sound = multiply(stages[block % kStages]);
    }
    await_copies<0>();
    return !__syncthreads_or(!sound);
  }

  // A 16x16 piece of a 16-bit tile: rows 0-7 then rows 8-15 of the first eight depths, then the same for the rest.
  template <typename Loader>
  static __device__ void load_piece(uint32_t (&piece)[4], const Loader& loader, const T* tile, int row, int depth) {
    row += lane() / 8 % 2 * 8, depth += lane() / 16 * 8;
    (loader.col_dense() ? depth : row) += lane() % 8;
    load_matrices(piece, tile + loader.index(row, depth), loader.col_dense());
  }

  __device__ void multiply_halves() const {
    Sums<float> sums = {};
    for_each_stage([&](const Stage& stage) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint32_t a[kDown][4], b[kAcross / 2][4];
#pragma unroll
        for (int i = 0; i < kDown; ++i) load_piece(a[i], left_, stage.left, warp_row() + 16 * i, step_depth(step));
#pragma unroll
        for (int j = 0; j < kAcross / 2; ++j) {
          load_piece(b[j], right_, stage.right, warp_col() + 16 * j, step_depth(step));
        }
        for_each_mma([&](int i, int j) { mma<T>(sums[i][j], a[i], b[j / 2][j % 2], b[j / 2][j % 2 + 2]); });
      }
      return true;
    });
    share_sums(sums);
  }

  // One step's fragments of float32 tiles, each value passed through `convert`.
  template <typename Value>
  struct Fragments {
    Value a[kDown][4], b[kAcross][2];
  };

  template <typename Value, typename Convert>
  __device__ __forceinline__ Fragments<Value> load_floats(const Stage& stage, int step, Convert convert) const {
    Fragments<Value> result;
    const T* left = stage.left + left_.index(warp_row() + lane() / 4, step_depth(step) + lane() % 4);
    const T* right = stage.right + right_.index(warp_col() + lane() / 4, step_depth(step) + lane() % 4);
#pragma unroll
    for (int i = 0; i < 4 * kDown; ++i) {
      result.a[i / 4][i % 4] = convert(left[left_.index(i / 4 * 16 + i % 2 * 8, i / 2 % 2 * 4)]);
    }
#pragma unroll
    for (int j = 0; j < 2 * kAcross; ++j) result.b[j / 2][j % 2] = convert(right[right_.index(j / 2 * 8, j % 2 * 4)]);
    return result;
  }

  // Three TF32 products stand for one of float32. Returns false if a value's magnitude rules that out.
  __device__ bool multiply_split() const {
    Sums<float> sums = {}, small = {};
    Magnitudes magnitudes;
    const bool sound = for_each_stage([&](const Stage& stage) {
      if (job_.tf32) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const auto f = load_floats<uint32_t>(stage, step, round_to_tf32);
          for_each_mma([&](int i, int j) { mma<float>(sums[i][j], f.a[i], f.b[j][0], f.b[j][1]); });
        }
        return true;
      }
      Sums<float> large = {};  // tensor cores truncate as they add, so only one stage is summed in them
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const auto rounded = [](float x) { return (__float_as_uint(x) + 0x1000) & 0xffffe000; };
        const auto high = load_floats<uint32_t>(stage, step, rounded);
        const auto low = load_floats<uint32_t>(stage, step, [&](float x) {
          magnitudes.include(x);
          return __float_as_uint(x - __uint_as_float(rounded(x)));
        });
        for_each_mma([&](int i, int j) { mma<float>(small[i][j], low.a[i], high.b[j][0], high.b[j][1]); });
        for_each_mma([&](int i, int j) { mma<float>(large[i][j], high.a[i], high.b[j][0], high.b[j][1]); });
        for_each_mma([&](int i, int j) { mma<float>(small[i][j], high.a[i], low.b[j][0], low.b[j][1]); });
      }
      add(sums, large);
      return !magnitudes.any_extreme();
    });
    add(sums, small);
    if (sound) share_sums(sums);
    return sound;
  }

  __device__ void multiply_float64() const {
    Sums<double> sums = {};
    for_each_stage([&](const Stage& stage) {
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step) {
        const auto f = load_floats<double>(stage, step, [](float x) { return double{x}; });
        for_each_mma([&](int i, int j) { mma_float64(sums[i][j], f.a[i], f.b[j]); });
      }
      return true;
    });
    share_sums(sums);
  }

  template <typename Body>
  static __device__ __forceinline__ void for_each_mma(Body body) {
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) body(i / kAcross, i % kAcross);
  }

  static __device__ __forceinline__ void add(Sums<float>& sums, const Sums<float>& part) {
    for_each_mma([&](int i, int j) {
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[i][j][e] += part[i][j][e];
    });
  }

  // The sums take the place of the stages.
  template <typename Sum>
  __device__ __forceinline__ void share_sums(const Sums<Sum>& sums) const {
    auto& own = (*static_cast<TeamSums*>(shared_))[team()];
    for_each_mma([&](int i, int j) {
#pragma unroll
      for (int e = 0; e < 4; e += 2) {
        float* pair = &own[warp_row() + 16 * i + 4 * e + lane() / 4][warp_col() + 8 * j + lane() % 4 * 2];
        *reinterpret_cast<float2*>(pair) = {float(sums[i][j][e]), float(sums[i][j][e + 1])};
      }
    });
  }

  __device__ void join_teams(float (&v)[4], int row, int col) const {
    v[0] = v[1] = v[2] = v[3] = 0.0f;
#pragma unroll
    for (int team = 0; team < kTeams; ++team) {
      const float4 part = reinterpret_cast<const float4&>((*static_cast<TeamSums*>(shared_))[team][row][col]);
      v[0] += part.x, v[1] += part.y, v[2] += part.z, v[3] += part.w;
    }
  }

  const Job& job_;
  const Tile& tile_;
  void* const shared_;
  const Left left_;
  const Right right_;
};

template <typename B>
__global__ void __launch_bounds__(kThreads, B::kResidents) gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) uint8_t shared[];
  const bool grouped = params.job.offsets;  // its tiles depend on global memory
  if (grouped) await_previous_kernel();
  Tile tile;
  if (!Scheduler(params.job, params.schedule).next(tile)) return;
  B block(params.job, tile, shared);
  if (!grouped) {
#if __CUDA_ARCH__ >= 900
    if (blockIdx.x < kEarlyBlocks) block.prefetch();
#endif
    await_previous_kernel();
  }
  block.run();
}

template <typename T, Family kFamily>
Status launch_gemm(const Launch& launch, const Job& job, const Plan& plan) {
  return with_kernel<kFamily>(plan.kernel, [&](auto index) {
    using B = Block<T, decltype(index)::value>;
    const Params params{job, Schedule::of(job, plan, B::kRows, B::kCols, B::kDepth)};
    return launch_kernel<gemm<B>>(launch, {params.schedule.units, kThreads, B::kSharedBytes}, params);
  });
}

}  // namespace fusedops::portable
