// The portable mainloop for tiles that reuse their operands: a cp.async pipeline through shared memory.
#pragma once

#include "../magnitudes.cuh"
#include "../scheduler.cuh"
#include "tile_loader.cuh"

namespace fusedops::portable {

template <typename T, int kIndex>
class Staged {
  using W = Warps<kIndex>;
  static constexpr int kStages = kKernels[kIndex].stages, kBlockK = kKernels[kIndex].k_bytes / sizeof(T);
  static constexpr int kDown = W::kDown, kAcross = W::kAcross;
  static constexpr int kStepK = 32 / sizeof(T), kSteps = kBlockK / kStepK / W::kKSlices;
  using ALoader = TileLoader<T, W::kRows, kBlockK>;
  using BLoader = TileLoader<T, W::kCols, kBlockK>;
  template <typename Accumulator>
  using Accumulators = typename W::template Accumulators<Accumulator>;

  struct Stage {
    T a[ALoader::kElements], b[BLoader::kElements];
  };

 public:
  static constexpr size_t kSharedBytes = sizeof(Stage) * kStages;

  __device__ Staged(const Job& job, const Tile& tile, void* shared)
      : job_(job),
        tile_(tile),
        shared_(shared),
        a_(job.a, tile.batch, tile.row, tile.row_end, job.k),
        b_(job.b, tile.b_batch, tile.col, job.b.extent, job.k) {}

  // Leaves the slices' accumulators in shared memory, in place of the stages.
  __device__ void multiply() const {
    if constexpr (sizeof(T) == 2) {
      multiply_halves();
    } else if (!multiply_split()) {
      multiply_float64();
    }
  }

 private:
  static __device__ int step_k(int step) { return (step * W::kKSlices + W::k_slice()) * kStepK; }

  // Runs `multiply` on each stage. Gives up, in every thread alike, once it has returned false in any.
  template <typename Multiply>
  __device__ __forceinline__ bool for_each_stage(Multiply multiply) const {
    Stage* stages = static_cast<Stage*>(shared_);
    bool sound = true;
#pragma unroll 1
    for (int ahead = 0; ahead < tile_.blocks + kStages - 1; ++ahead) {
      const int block = ahead - (kStages - 1);
      if (block >= 0) {
        cp_async_wait<kStages - 2>();
        if (__syncthreads_or(!sound)) break;
      }
      if (ahead < tile_.blocks) {
        a_.load(stages[ahead % kStages].a, tile_.first_block + ahead);
        b_.load(stages[ahead % kStages].b, tile_.first_block + ahead);
      }
      cp_async_commit();
      if (block >= 0) sound = multiply(stages[block % kStages]);
    }
    cp_async_wait<0>();
    return !__syncthreads_or(!sound);
  }

  // A 16x16 piece of a 16-bit tile: rows 0-7 then rows 8-15 of the first eight values of K, then the same for the rest.
  template <typename Loader>
  static __device__ void load_piece(uint32_t (&piece)[4], const Loader& loader, const T* tile, int row, int k) {
    row += W::lane() / 8 % 2 * 8, k += W::lane() / 16 * 8;
    (loader.col_dense() ? k : row) += W::lane() % 8;
    ldmatrix(piece, tile + loader.index(row, k), loader.col_dense());
  }

  __device__ void multiply_halves() const {
    Accumulators<float> acc = {};
    for_each_stage([&](const Stage& stage) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint32_t a[kDown][4], b[kAcross / 2][4];
#pragma unroll
        for (int i = 0; i < kDown; ++i) load_piece(a[i], a_, stage.a, W::row() + 16 * i, step_k(step));
#pragma unroll
        for (int j = 0; j < kAcross / 2; ++j) {
          load_piece(b[j], b_, stage.b, W::col() + 16 * j, step_k(step));
        }
        W::for_each_mma([&](int i, int j) { mma<T>(acc[i][j], a[i], b[j / 2][j % 2], b[j / 2][j % 2 + 2]); });
      }
      return true;
    });
    W::share(shared_, acc);
  }

  // One step's fragments of float32 tiles, each value passed through `convert`.
  template <typename Value>
  struct Fragments {
    Value a[kDown][4], b[kAcross][2];
  };

  template <typename Value, typename Convert>
  __device__ __forceinline__ Fragments<Value> load_floats(const Stage& stage, int step, Convert convert) const {
    Fragments<Value> result;
    const T* a = stage.a + a_.index(W::row() + W::lane() / 4, step_k(step) + W::lane() % 4);
    const T* b = stage.b + b_.index(W::col() + W::lane() / 4, step_k(step) + W::lane() % 4);
#pragma unroll
    for (int i = 0; i < 4 * kDown; ++i) {
      result.a[i / 4][i % 4] = convert(a[a_.index(i / 4 * 16 + i % 2 * 8, i / 2 % 2 * 4)]);
    }
#pragma unroll
    for (int j = 0; j < 2 * kAcross; ++j) result.b[j / 2][j % 2] = convert(b[b_.index(j / 2 * 8, j % 2 * 4)]);
    return result;
  }

  // Three TF32 products stand for one of float32. Returns false if a value's magnitude rules that out.
  __device__ bool multiply_split() const {
    Accumulators<float> acc = {}, small = {};
    Magnitudes magnitudes;
    const bool sound = for_each_stage([&](const Stage& stage) {
      if (job_.tf32) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const auto f = load_floats<uint32_t>(stage, step, round_to_tf32);
          W::for_each_mma([&](int i, int j) { mma<float>(acc[i][j], f.a[i], f.b[j][0], f.b[j][1]); });
        }
        return true;
      }
      Accumulators<float> large = {};  // tensor cores truncate as they add, so only one stage is summed in them
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const auto rounded = [](float x) { return (__float_as_uint(x) + 0x1000) & 0xffffe000; };
        const auto high = load_floats<uint32_t>(stage, step, rounded);
        const auto low = load_floats<uint32_t>(stage, step, [&](float x) {
          magnitudes.include(x);
          return __float_as_uint(x - __uint_as_float(rounded(x)));
        });
        W::for_each_mma([&](int i, int j) { mma<float>(small[i][j], low.a[i], high.b[j][0], high.b[j][1]); });
        W::for_each_mma([&](int i, int j) { mma<float>(large[i][j], high.a[i], high.b[j][0], high.b[j][1]); });
        W::for_each_mma([&](int i, int j) { mma<float>(small[i][j], high.a[i], low.b[j][0], low.b[j][1]); });
      }
      add(acc, large);
      return !magnitudes.any_extreme();
    });
    add(acc, small);
    if (sound) W::share(shared_, acc);
    return sound;
  }

  __device__ void multiply_float64() const {
    Accumulators<double> acc = {};
    for_each_stage([&](const Stage& stage) {
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step) {
        const auto f = load_floats<double>(stage, step, [](float x) { return double{x}; });
        W::for_each_mma([&](int i, int j) { mma_float64(acc[i][j], f.a[i], f.b[j]); });
      }
      return true;
    });
    W::share(shared_, acc);
  }

  static __device__ __forceinline__ void add(Accumulators<float>& acc, const Accumulators<float>& part) {
    W::for_each_mma([&](int i, int j) {
#pragma unroll
      for (int e = 0; e < 4; ++e) acc[i][j][e] += part[i][j][e];
    });
  }

  const Job& job_;
  const Tile& tile_;
  void* const shared_;
  const ALoader a_;
  const BLoader b_;
};

}  // namespace fusedops::portable
