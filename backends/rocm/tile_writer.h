// Takes a block's sums through LDS, so that neighbouring threads finish and store neighbouring elements.
#pragma once

#include "../common/epilogue.cuh"
#include "matrix_core.h"

namespace fusedops::rocm {

constexpr int kRun = 4;  // adjacent sums that a thread finishes together

// The result as the kernel sees it: if `transposed`, the kernel's rows are the epilogue's columns.
struct Destination {
  Epilogue epilogue;
  int64_t rows, cols;
  bool transposed;
  bool gated;  // never transposed, and with no scale, bias or c
  void* up_product;
};

// Where a sum waits in a slab that is `kCols` wide. Runs are permuted to spread a column over the banks.
template <int kCols>
__host__ __device__ constexpr int slab_index(int row, int col) {
  return row * kCols + (col ^ row % 8 * kRun);
}

// Writes a lane's sums of the fragment that starts at column `col`, a run at a time where they are adjacent.
template <int kCols>
__device__ __forceinline__ void stage_sums(float* slab, int row, int col, int lane, const Sums& sums) {
  constexpr int kAdjacent = column_of_sum(0, 1) == 1 ? kRun : 1;
#pragma unroll
  for (int i = 0; i < kLaneSums; i += kAdjacent) {
    Lanes<float, kAdjacent> part;
#pragma unroll
    for (int e = 0; e < kAdjacent; ++e) part[e] = sums[i + e];
    *reinterpret_cast<decltype(part)*>(slab + slab_index<kCols>(row, col + column_of_sum(lane, i))) = part;
  }
}

__device__ __forceinline__ void finish_one(const Destination& destination, float sum, int64_t batch, int64_t down,
                                           int64_t across) {
  const int64_t row = destination.transposed ? across : down, col = destination.transposed ? down : across;
  finish_element(destination.epilogue, sum, load_bias_alpha(destination.epilogue, batch, col), batch, row, col);
}

template <int kCount>
__device__ __forceinline__ void store_run(void* data, DType dtype, int64_t offset, const float (&values)[kCount]) {
  if (!data) return;
  with_element_type(dtype, [&](auto type) {
    const auto pack = Pack<decltype(type), kCount>::rounded(values);
    __builtin_memcpy(static_cast<decltype(type)*>(data) + offset, &pack, kCount * sizeof type);  // one store
  });
}

// out = silu(z) * up, for adjacent elements. Each of the three is stored if it has a place.
template <int kCount>
__device__ __forceinline__ void finish_gated(const Destination& destination, const float* z, const float* up,
                                             int64_t batch, int64_t row, int64_t col) {
  const Matrix& out = destination.epilogue.out;
  const int64_t offset = offset_of(out, batch, row, col);
  float gates[kCount], ups[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) gates[i] = z[i], ups[i] = up[i];
  store_run(destination.epilogue.preactivation, out.dtype, offset, gates);
  store_run(destination.up_product, out.dtype, offset, ups);
#pragma unroll
  for (int i = 0; i < kCount; ++i) gates[i] = activate<Activation::kSilu>(gates[i], 0.0f) * ups[i];
  store_run(out.data, out.dtype, offset, gates);
}

// Finishes a run that is whole and adjacent in the output. Unless transposed, `terms` are those of its columns.
__device__ __forceinline__ void finish_run(const Destination& destination, Lanes<float, kRun> sums,
                                           BiasAlpha (&terms)[kRun], int64_t batch, int64_t down, int64_t across) {
  const Epilogue& epilogue = destination.epilogue;
  const bool transposed = destination.transposed;
  if (transposed) terms[0] = terms[1] = terms[2] = terms[3] = load_bias_alpha(epilogue, batch, down);
  const int64_t row = transposed ? across : down, col = transposed ? down : across;

  float values[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    values[i] = scale_and_bias(epilogue, sums[i], terms[i]);
    if (const Matrix& c = epilogue.c; c.data) {
      const int64_t offset = offset_of(c, batch, row + i * transposed, col + i * !transposed);
      values[i] = add_c(epilogue, values[i], load_as_float(c.data, c.dtype, offset));
    }
  }
  const int64_t offset = offset_of(epilogue.out, batch, row, col);
  store_run(epilogue.preactivation, epilogue.out.dtype, offset, values);
  with_activation(epilogue.activation, [&](auto tag) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = activate<decltype(tag)::value>(values[i], terms[i].slope);
  });
  store_run(epilogue.out.data, epilogue.out.dtype, offset, values);
}

// Each pass moves one row of fragments from every wave. `Block` describes the tile; `slab` is LDS that is free.
template <typename Block>
__device__ __forceinline__ void write_tile(const typename Block::Wave& wave, float* slab,
                                           const Destination& destination, int64_t batch, int64_t top, int64_t left) {
  constexpr int kCols = Block::kCols, kRuns = kCols / kRun, kSlabRows = Block::kWavesDown * kFragment;
  const int lane = Block::lane(), own_row = Block::wave_down() * kFragment + lane % kFragment;
  const int col = threadIdx.x % kRuns * kRun;
  const int64_t across = left + col;
  const Matrix& out = destination.epilogue.out;
  const bool whole =
      across + kRun <= destination.cols && (destination.transposed ? out.row_stride : out.col_stride) == 1;
  BiasAlpha terms[kRun] = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (whole && !destination.transposed) terms[i] = load_bias_alpha(destination.epilogue, batch, across + i);
  }

#pragma unroll 1
  for (int pass = 0; pass < Block::Wave::kDown; ++pass) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Block::Wave::kDown; ++i) {
      if (i != pass) continue;  // registers cannot be indexed at run time
#pragma unroll
      for (int j = 0; j < Block::Wave::kAcross; ++j) {
        stage_sums<kCols>(slab, own_row, Block::wave_col() + j * kFragment, lane, wave.sums[i][j]);
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int row = threadIdx.x / kRuns; row < kSlabRows; row += Block::kThreads / kRuns) {
      const int64_t down = top + row / kFragment * Block::kWaveRows + pass * kFragment + row % kFragment;
      if (down >= destination.rows) break;
      const float* run = slab + slab_index<kCols>(row, col);
      if (destination.gated) {
        if (col >= kCols / 2) break;
        const float* up = slab + slab_index<kCols>(row, col + kCols / 2);
        if (whole) finish_gated<kRun>(reread(destination), run, up, batch, down, across);
#pragma unroll 1
        for (int i = 0; !whole && i < kRun && across + i < destination.cols; ++i) {
          finish_gated<1>(reread(destination), run + i, up + i, batch, down, across + i);
        }
        continue;
      }
      if (whole) {
        finish_run(reread(destination), *reinterpret_cast<const Lanes<float, kRun>*>(run), terms, batch, down, across);
        continue;
      }
#pragma unroll 1
      for (int i = 0; i < kRun && across + i < destination.cols; ++i) {
        finish_one(reread(destination), run[i], batch, down, across + i);
      }
    }
  }
}

}  // namespace fusedops::rocm
