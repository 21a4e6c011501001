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
  static constexpr int kRows = W::kRows, kCols = W::kCols, kBlockK = kKernels[kIndex].k_bytes / sizeof(T);
  static constexpr int kBlocksPerSm = blocks_per_sm(kKernels[kIndex]);
  static constexpr int kSharedBytes = std::max(Mainloop::kSharedBytes, sizeof(typename W::SliceAccumulators));
  static_assert(kSharedBytes <= 99 * 1024, "the most that every card from sm_80 on allows");

  __device__ Block(const Job& job, const Tile& tile, void* shared)
      : job_(job), tile_(tile), shared_(shared), mainloop_(job, tile, shared) {}

  __device__ void prefetch() const {
    if (prefetches_a(job_, tile_)) prefetch<kRows>(job_.a, tile_.batch, tile_.row);
    if (prefetches_b(job_, tile_)) prefetch<kCols>(job_.b, tile_.b_batch, tile_.col);
  }

  __device__ void run() {
    // A thread finishes the same four columns of several rows. Their epilogue vectors can load while the products run.
    const int threads_per_row = job_.b.up ? kCols / 8 : kCols / 4;
    const int col = (threadIdx.x & threads_per_row - 1) * 4,
              first_row = (job_.b.up ? 2 * threadIdx.x : threadIdx.x) / (kCols / 4) * kPatchRows;
    Quads<kPatchRows> quads{{tile_.out_batch, tile_.row + first_row, tile_.col + col}};
    quads.cols = min(job_.b.extent - quads.col, int64_t{4});
    if (first_row < kRows) quads.load_vectors(job_, tile_.b_batch);
    mainloop_.multiply();
    __syncthreads();
    const int rows = quads.cols > 0 ? min(tile_.row_end - tile_.row, int64_t{kRows}) : 0;
#pragma unroll 1
    for (int row = first_row; row < rows; row += (job_.b.up ? 2 : 1) * kThreads / (kCols / 4) * kPatchRows) {
      quads.row = tile_.row + row, quads.rows = rows - row;
      if (job_.vectors_along_rows && row != first_row) quads.load_vectors(job_, tile_.b_batch);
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
    const int64_t first = int64_t{tile_.first_block} * kBlockK,
                  end = min(job_.k, first + int64_t{tile_.blocks} * kBlockK);
#pragma unroll 1
    for (int run = threadIdx.x; run < kRuns; run += kThreads) {
      const int64_t row = start + (col_dense ? run % kRunsAcross * kRun : run % kExtent);
      const int64_t k = first + (col_dense ? run / kRunsAcross : run / kExtent * kRun);
      if (row >= operand.extent || k >= end) break;
      prefetch_l2(static_cast<const T*>(operand.data) + offset_of(operand, batch, row, k));
    }
  }

  const Job& job_;
  const Tile& tile_;
  void* const shared_;
  Mainloop mainloop_;
};

template <typename B>
__global__ void __launch_bounds__(kThreads, B::kBlocksPerSm) gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) uint8_t shared[];
  const bool grouped = params.job.offsets;  // its tiles depend on global memory
  if (grouped) griddepcontrol_wait();
  Tile tile;
  if (!Scheduler(params.job, params.schedule).next(tile)) return;
  B block(params.job, tile, shared);
  if (!grouped) {
#if __CUDA_ARCH__ >= 900
    if (blockIdx.x < kEarlyBlocks) block.prefetch();
#endif
    griddepcontrol_wait();
  }
  griddepcontrol_launch_dependents();
  block.run();
}

template <typename T, Family kFamily>
Status launch_gemm(const Launch& launch, const Job& job, const Plan& plan) {
  return with_kernel<kFamily>(plan.kernel, [&](auto index) {
    using B = Block<T, decltype(index)::value>;
    const Params params{job, Schedule::of(job, plan, B::kRows, B::kCols, B::kBlockK)};
    return launch_kernel<gemm<B>>(launch, {params.schedule.units, kThreads, B::kSharedBytes}, params);
  });
}

}  // namespace fusedops::portable
