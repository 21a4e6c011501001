// The mainloop for float16, bfloat16 and TF32: ldmatrix and mma.sync.
#pragma once

#include "pipeline.cuh"

namespace fusedops::portable {

template <typename S>
class MmaMainloop {
  using T = typename S::T;
  static constexpr int kWarpArea = S::kRows * S::kCols / (S::kSliceThreads / 32);
  static constexpr int kWarpCols = std::min(S::kCols, kWarpArea < 64 * 64 ? 32 : 64), kWarpRows = kWarpArea / kWarpCols;
  static constexpr int kDown = kWarpRows / 16, kAcross = kWarpCols / 8;  // mma tiles of a warp
  static constexpr int kStepK = 32 / sizeof(T), kSteps = S::kBlockK / kStepK / S::kKSlices;
  static_assert(kSteps % 2 == 0, "two sets of fragments take turns");
  // Tensor cores truncate as they add, which biases a long sum, so it leaves them after each run of this many blocks.
  static constexpr int kRunBlocks = 512 / kSteps;

 public:
  using Shape = S;
  using Prepared = Nothing;
  static constexpr int kSharedBytes = Pipeline<S>::kBytes;

  __device__ __forceinline__ MmaMainloop(const Job& job, const Tile& tile, KRange k, uint8_t* shared, Nothing)
      : job_(job), tile_(tile), stages_(job, tile, k, shared) {}

  __device__ __forceinline__ void start() { stages_.template start<S::kStages>(); }

  __device__ __forceinline__ void multiply() {
    volatile float earlier_runs[kDown * kAcross * 4];  // in local memory, since no register is free
    stages_.template advance<S::kStages - 1>();
#pragma unroll 1
    for (int done = 0;;) {
      const int blocks = min(tile_.blocks - done, kRunBlocks);
      for_each_sum([](int, float& sum) { sum = 0.0f; });
      if constexpr (S::kReadsUnaligned) {
        multiply_run(job_.a, job_.b, blocks);  // one loop, since the code that fills a stage is long
      } else {
        with_orientations(job_, [&](auto a, auto b) { multiply_run(a, b, blocks); });
      }
      if (rarely(done > 0)) for_each_sum([&](int i, float& sum) { sum += earlier_runs[i]; });
      if (!rarely((done += blocks) < tile_.blocks)) break;
      for_each_sum([&](int i, float& sum) { earlier_runs[i] = sum; });
    }
    stages_.drain();
  }

  __device__ __forceinline__ void share(typename S::Sums& sums, int first_row) {
    if (S::kPassRows < S::kRows && warp_row() / S::kPassRows != first_row / S::kPassRows) return;
    auto* rows = &sums[S::k_slice()][warp_row() - first_row + lane() / 4];
#pragma unroll
    for (int i = 0; i < 2 * kDown; ++i) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        const float* pair = &acc_[i / 2][j][i % 2 * 2];
        reinterpret_cast<float2&>(rows[8 * i][warp_col() + 8 * j + lane() % 4 * 2]) = {pair[0], pair[1]};
      }
    }
  }

 private:
  struct Fragments {
    uint32_t a[kDown][4], b[kAcross / 2][4];
  };

  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int warp_row() { return threadIdx.x % S::kSliceThreads / 32 / (S::kCols / kWarpCols) * kWarpRows; }
  static __device__ int warp_col() { return threadIdx.x / 32 % (S::kCols / kWarpCols) * kWarpCols; }

  template <typename Body>
  __device__ __forceinline__ void for_each_sum(Body body) {
#pragma unroll
    for (int i = 0; i < kDown * kAcross * 4; ++i) body(i, acc_[i / 4 / kAcross][i / 4 % kAcross][i % 4]);
  }

  // Each step's fragments are fetched during the step before, from one stage to the next too.
  template <typename A, typename B>
  __device__ __forceinline__ void multiply_run(const A& a, const B& b, int blocks) {
    const auto load = [&](Fragments& f, int step) {
      with_orientation(a, [&](auto tag) { load_pieces<S::kRows, tag, false>(f.a, stages_.a(), warp_row(), step); });
      with_orientation(b, [&](auto tag) { load_pieces<S::kCols, tag, true>(f.b, stages_.b(), warp_col(), step); });
    };
    Fragments fragments[2];
    load(fragments[0], 0);
#pragma unroll 1
    for (; blocks > 0; --blocks) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const bool last = step == kSteps - 1;
        if (last) stages_.template advance<S::kStages - 2>();
        load(fragments[(step + 1) % 2], (step + 1) % kSteps);
        if (last) stages_.fill();
        multiply_step(fragments[step % 2]);
      }
    }
  }

  // A piece is 16 rows by one step of K, in four quarters: for A the rows change first, and for B the K.
  template <int kExtent, bool kColDense, bool kIsB, int kCount>
  static __device__ __forceinline__ void load_pieces(uint32_t (&pieces)[kCount][4], const uint8_t* stage, int row,
                                                     int step) {
    using Layout = StageLayout<S, kExtent, kColDense>;
    const auto row_of = [](int quarter) { return (kIsB ? quarter / 2 : quarter % 2) * 8; };
    const auto k_of = [](int quarter) { return (kIsB ? quarter % 2 : quarter / 2) * kStepK / 2; };
    const int k = S::k_slice() * kStepK, step_k = step * S::kKSlices * kStepK;
    if constexpr (S::kTf32 && kColDense) {
      const uint32_t start = Layout::offset(row + lane() / 4, k + lane() % 4);
#pragma unroll
      for (int i = 0; i < 4 * kCount; ++i) {
        const uint32_t offset = Layout::moved(start, i / 4 * 16 + row_of(i % 4), step_k + k_of(i % 4));
        pieces[i / 4][i % 4] = *reinterpret_cast<const uint32_t*>(stage + offset);
      }
    } else {
      const int quarter = lane() / 8, line = lane() % 8;
      const uint32_t start =
          Layout::offset(row + row_of(quarter) + (kColDense ? 0 : line), k + k_of(quarter) + (kColDense ? line : 0));
#pragma unroll
      for (int i = 0; i < kCount; ++i) ldmatrix(pieces[i], stage + Layout::moved(start, 16 * i, step_k), kColDense);
    }
  }

  __device__ __forceinline__ void multiply_step(Fragments& f) {
    if constexpr (S::kTf32) {
#pragma unroll
      for (int i = 0; i < 4 * (kDown + kAcross / 2); ++i) {
        uint32_t& bits = i < 4 * kDown ? f.a[i / 4][i % 4] : f.b[i / 4 - kDown][i % 4];
        bits = round_to_tf32(__uint_as_float(bits));
      }
    }
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int across = 0; across < kAcross; ++across) {
        const int j = i % 2 ? kAcross - 1 - across : across;  // to and fro, so that one operand is always reused
        mma<T>(acc_[i][j], f.a[i], f.b[j / 2][j % 2 * 2], f.b[j / 2][j % 2 * 2 + 1]);
      }
    }
  }

  const Job& job_;
  const Tile& tile_;
  Pipeline<S> stages_;
  float acc_[kDown][kAcross][4];
};

}  // namespace fusedops::portable
