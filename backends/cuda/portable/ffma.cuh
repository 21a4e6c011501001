// float32 products that are too small to repay splitting: plain multiply-adds. They need no look at
// the values, and selections come out exact.
#pragma once

#include "pipeline.cuh"

namespace fusedops::portable {

// A thread's part of a tile.
template <typename S>
class FfmaTile {
  static constexpr int kThreadCols = 4, kThreadRows = S::kRows * S::kCols / S::kSliceThreads / kThreadCols;
  static constexpr int kDown = S::kRows / kThreadRows, kAcross = S::kCols / kThreadCols;  // threads of a slice
  static constexpr int kStepK = 8;
  // With no slices, a term would meet over 64 roundings by K = 2048. So what adding a block loses goes into the next
  // (Kahan), but for a small kernel, which the planner keeps to a short K.
  static constexpr bool kCompensates = S::kSpec.consumers == 1 && !is_small(S::kSpec);
  using Accumulators = float[kThreadRows][kThreadCols];

 public:
  // Each block is summed by itself, so that the error grows with the number of blocks and not with K.
  template <bool kAColDense, bool kBColDense>
  __device__ __forceinline__ void multiply_block(const uint8_t* stage, int valid_k) {
    Accumulators block;
    for_each_sum([&](int i, int j) { block[i][j] = kCompensates ? lost_[i][j] : 0.0f; });
#pragma unroll
    for (int k = 0; k < S::kBlockK; k += S::kKSlices * kStepK) {
      if (k > 0 && k >= valid_k) break;
#pragma unroll
      for (int quad = 0; quad < kStepK; quad += 4) {
        float a[kThreadRows][4], b[kThreadCols][4];
        load<S::kRows, kAColDense>(a, stage, thread_row(), k + quad);
        load<S::kCols, kBColDense>(b, stage + S::kABytes, thread_col(), k + quad);
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          for_each_sum([&](int i, int j) { block[i][j] = fmaf(a[i][n], b[j][n], block[i][j]); });
        }
      }
    }
    for_each_sum([&](int i, int j) {
      const float total = acc_[i][j] + block[i][j];
      if (kCompensates) lost_[i][j] = fabsf(total) < INFINITY ? acc_[i][j] - total + block[i][j] : 0.0f;
      acc_[i][j] = total;
    });
  }

  __device__ __forceinline__ void share(typename S::Sums& sums, const Operand& a, const Operand& b) const {
    static_assert(S::kPassRows == S::kRows);
    with_orientation(b, [&](auto b_col_dense) {
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        float* row = sums[S::k_slice()][place<kDown>(is_col_dense(a.layout), thread_row(), i)];
        if constexpr (b_col_dense) {
          reinterpret_cast<float4*>(row)[thread_col()] = {acc_[i][0], acc_[i][1], acc_[i][2], acc_[i][3]};
        } else {
#pragma unroll
          for (int j = 0; j < kThreadCols; ++j) row[place<kAcross>(false, thread_col(), j)] = acc_[i][j];
        }
      }
    });
  }

 private:
  // Neighbouring lanes share an address of either operand, which halves the cost of a 16-byte load.
  static __device__ int thread_row() { return threadIdx.x % S::kSliceThreads / (2 * kAcross) * 2 + threadIdx.x % 2; }
  static __device__ int thread_col() { return threadIdx.x / 2 % kAcross; }

  // Where the i-th row or column of one of kThreads threads lies, so that its loads are wide and free of bank
  // conflicts.
  template <int kThreads>
  static __device__ constexpr int place(bool col_dense, int thread, int i) {
    return col_dense ? 4 * (thread + i / 4 * kThreads) + i % 4 : thread + i * kThreads;
  }

  // Four values of K, from the slice's k-th on, of each of the thread's rows or columns.
  template <int kExtent, bool kColDense, int kCount>
  static __device__ __forceinline__ void load(float (&values)[kCount][4], const uint8_t* stage, int thread, int k) {
    using Layout = StageLayout<S, kExtent, kColDense>;
    const uint32_t start = Layout::offset(place<kExtent / kCount>(kColDense, thread, 0), S::k_slice() * kStepK);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int first = kColDense ? i / 4 * 4 : i, n = kColDense ? i % 4 : 0;
      const uint32_t offset = Layout::moved(start, place<kExtent / kCount>(kColDense, 0, first), k + n);
      const float4 vector = *reinterpret_cast<const float4*>(stage + offset);
#pragma unroll
      for (int e = 0; e < 4; ++e) (kColDense ? values[first + e][n] : values[i][e]) = (&vector.x)[e];
    }
  }

  template <typename Body>
  static __device__ __forceinline__ void for_each_sum(Body body) {
#pragma unroll
    for (int i = 0; i < kThreadRows * kThreadCols; ++i) body(i / kThreadCols, i % kThreadCols);
  }

  Accumulators acc_ = {}, lost_ = {};
};

template <typename S>
class FfmaMainloop {
 public:
  using Shape = S;
  using Prepared = Nothing;
  static constexpr int kSharedBytes = Pipeline<S>::kBytes;

  __device__ __forceinline__ FfmaMainloop(const Job& job, const Tile& tile, KRange k, uint8_t* shared, Nothing)
      : job_(job), blocks_(tile.blocks), last_valid_k_(k.in_last_block), stages_(job, tile, k, shared) {}

  __device__ __forceinline__ void start() { stages_.template start<S::kStages - 1>(); }

  __device__ __forceinline__ void multiply() {
#pragma unroll 1
    for (int blocks = blocks_; blocks > 0; --blocks) {
      stages_.template advance<S::kStages - 2>();
      stages_.fill();
      with_orientations(job_, [&](auto a, auto b) {
        math_.template multiply_block<a, b>(stages_.stage(), blocks > 1 ? S::kBlockK : last_valid_k_);
      });
    }
    stages_.drain();
  }

  __device__ __forceinline__ void share(typename S::Sums& sums, int) const { math_.share(sums, job_.a, job_.b); }

 private:
  const Job& job_;
  const int blocks_, last_valid_k_;
  Pipeline<S> stages_;
  FfmaTile<S> math_;
};

}  // namespace fusedops::portable
