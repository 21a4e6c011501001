// Products of float16, bfloat16 and TF32: ldmatrix and mma.sync.
#pragma once

#include "pipeline.cuh"

namespace fusedops::portable {

// A warp's part of a tile.
template <typename S>
class MmaTile {
  using T = typename S::T;
  static constexpr int kWarpArea = S::kRows * S::kCols / (S::kSliceThreads / 32);
  static constexpr int kWarpCols = std::min(S::kCols, kWarpArea < 64 * 64 ? 32 : 64), kWarpRows = kWarpArea / kWarpCols;
  static constexpr int kDown = kWarpRows / 16, kAcross = kWarpCols / 8;  // mma tiles of a warp
  static constexpr int kStepK = 32 / sizeof(T);

 public:
  static constexpr int kSteps = S::kBlockK / kStepK / S::kKSlices, kSums = kDown * kAcross * 4;

  struct Fragments {
    uint32_t a[kDown][4], b[kAcross / 2][4];
  };

  // `a` and `b` are whatever with_orientation() takes.
  template <typename A, typename B>
  static __device__ __forceinline__ void load(Fragments& f, const A& a, const B& b, const uint8_t* stage, int step) {
    with_orientation(a, [&](auto tag) { load_pieces<S::kRows, tag, false>(f.a, stage, warp_row(), step); });
    with_orientation(b, [&](auto tag) { load_pieces<S::kCols, tag, true>(f.b, stage + S::kABytes, warp_col(), step); });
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

  template <bool kAColDense, bool kBColDense>
  __device__ __forceinline__ void multiply_block(const uint8_t* stage, int) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Fragments fragments;
      load(fragments, std::bool_constant<kAColDense>{}, std::bool_constant<kBColDense>{}, stage, step);
      multiply_step(fragments);
    }
  }

  template <typename Body>
  __device__ __forceinline__ void for_each_sum(Body body) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) body(i, acc_[i / 4 / kAcross][i / 4 % kAcross][i % 4]);
  }

  __device__ __forceinline__ void share(typename S::Sums& sums, const Operand&, const Operand&,
                                        int first_row = 0) const {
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
  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int warp_row() { return threadIdx.x % S::kSliceThreads / 32 / (S::kCols / kWarpCols) * kWarpRows; }
  static __device__ int warp_col() { return threadIdx.x / 32 % (S::kCols / kWarpCols) * kWarpCols; }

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

  float acc_[kDown][kAcross][4] = {};
};

template <typename S>
class MmaMainloop {
  using Math = MmaTile<S>;
  static constexpr int kSteps = Math::kSteps;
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
    volatile float earlier_runs[Math::kSums];  // in local memory, since no register is free
    stages_.template advance<S::kStages - 1>();
#pragma unroll 1
    for (int done = 0;;) {
      const int blocks = min(tile_.blocks - done, kRunBlocks);
      math_.for_each_sum([](int, float& sum) { sum = 0.0f; });
      if constexpr (S::kReadsUnaligned) {
        multiply_run(job_.a, job_.b, blocks);  // one loop, since the code that fills a stage is long
      } else {
        with_orientations(job_, [&](auto a, auto b) { multiply_run(a, b, blocks); });
      }
      if (rarely(done > 0)) math_.for_each_sum([&](int i, float& sum) { sum += earlier_runs[i]; });
      if (!rarely((done += blocks) < tile_.blocks)) break;
      math_.for_each_sum([&](int i, float& sum) { earlier_runs[i] = sum; });
    }
    stages_.drain();
  }

  __device__ __forceinline__ void share(typename S::Sums& sums, int first_row) const {
    math_.share(sums, job_.a, job_.b, first_row);
  }

 private:
  // Each step's fragments are fetched during the step before, from one stage to the next too.
  template <typename A, typename B>
  __device__ __forceinline__ void multiply_run(const A& a, const B& b, int blocks) {
    typename Math::Fragments fragments[2];
    Math::load(fragments[0], a, b, stages_.stage(), 0);
#pragma unroll 1
    for (; blocks > 0; --blocks) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const bool last = step == kSteps - 1;
        if (last) stages_.template advance<S::kStages - 2>();
        Math::load(fragments[(step + 1) % 2], a, b, stages_.stage(), (step + 1) % kSteps);
        if (last) stages_.fill();
        math_.multiply_step(fragments[step % 2]);
      }
    }
  }

  const Job& job_;
  const Tile& tile_;
  Pipeline<S> stages_;
  Math math_;
};

}  // namespace fusedops::portable
