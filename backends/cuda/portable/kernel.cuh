// The portable kernel: mma.sync, for sm_80 and newer. It takes any shape, stride and alignment.
// A thread block computes one tile.
#pragma once

#include "../finish.cuh"
#include "../launch.h"
#include "staged.cuh"
#include "unstaged.cuh"

namespace fusedops::portable {

struct Params {
  Job job;
  Schedule schedule;
};

template <typename T, int kIndex>
class Block {
  using W = Warps<kIndex>;
  using Mainloop = std::conditional_t<kKernels[kIndex].stages == 0, Unstaged<T, kIndex>, Staged<T, kIndex>>;
  static constexpr int kPatchRows = W::kRows * W::kCols >= 16 * kThreads ? 4 : 1;

 public:
  static constexpr int kRows = W::kRows, kCols = W::kCols, kDepth = kKernels[kIndex].depth / sizeof(T);
  static constexpr int kResidents = residents(kKernels[kIndex]);
  static constexpr int kSharedBytes = std::max(Mainloop::kSharedBytes, sizeof(typename W::TeamSums));
  static_assert(kSharedBytes <= 99 * 1024, "the most that every card from sm_80 on allows");

  __device__ Block(const Job& job, const Tile& tile, void* shared)
      : job_(job), tile_(tile), shared_(shared), mainloop_(job, tile, shared) {}

  __device__ void prefetch() const {
    if (prefetches_left(job_, tile_)) prefetch<kRows>(job_.left, tile_.batch, tile_.row);
    if (prefetches_right(job_, tile_)) prefetch<kCols>(job_.right, tile_.right_batch, tile_.col);
  }

  __device__ void run() {
    // A thread finishes the same four columns of several rows. Their terms can load while the products run.
    const int threads_per_row = job_.right.up ? kCols / 8 : kCols / 4;
    const int col = (threadIdx.x & threads_per_row - 1) * 4,
              first_row = (job_.right.up ? 2 * threadIdx.x : threadIdx.x) / (kCols / 4) * kPatchRows;
    Quads<kPatchRows> quads{{tile_.out_batch, tile_.row + first_row, tile_.col + col}};
    quads.cols = min(job_.right.extent - quads.col, int64_t{4});
    if (first_row < kRows) quads.load_terms(job_, tile_.right_batch);
    mainloop_.multiply();
    __syncthreads();
    const int rows = quads.cols > 0 ? min(tile_.row_end - tile_.row, int64_t{kRows}) : 0;
#pragma unroll 1
    for (int row = first_row; row < rows; row += (job_.right.up ? 2 : 1) * kThreads / (kCols / 4) * kPatchRows) {
      quads.row = tile_.row + row, quads.rows = rows - row;
      if (job_.terms_along_rows && row != first_row) quads.load_terms(job_, tile_.right_batch);
      float v[4 * kPatchRows];
      W::join(shared_, v, row, col);
      quads.template finish</*kMayGate=*/true>(job_, v, tile_.padding,
                                               [&](auto& up) { W::join(shared_, up, row, col + kCols / 2); });
    }
  }

 private:
  // Asks L2 for the start of an operand's tile, 64 bytes at a time.
  template <int kExtent>
  __device__ void prefetch(const Operand& operand, int batch, int64_t start) const {
    constexpr int kRun = 64 / sizeof(T), kRunsAcross = ceil_div(kExtent, kRun), kRuns = 4 * kThreads;
    const bool col_dense = is_col_dense(operand.layout);
    const int64_t first = int64_t{tile_.first_block} * kDepth,
                  end = min(job_.depth, first + int64_t{tile_.blocks} * kDepth);
#pragma unroll 1
    for (int run = threadIdx.x; run < kRuns; run += kThreads) {
      const int64_t row = start + (col_dense ? run % kRunsAcross * kRun : run % kExtent);
      const int64_t depth = first + (col_dense ? run / kRunsAcross : run / kExtent * kRun);
      if (row >= operand.extent || depth >= end) break;
      prefetch_l2(static_cast<const T*>(operand.data) + offset_of(operand, batch, row, depth));
    }
  }

  const Job& job_;
  const Tile& tile_;
  void* const shared_;
  Mainloop mainloop_;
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
  admit_next_kernel();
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
