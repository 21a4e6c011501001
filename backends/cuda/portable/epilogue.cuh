// From a tile's sums in shared memory to the output.
#pragma once

#include "../../common/pack.cuh"
#include "../finish.cuh"
#include "../scheduler.cuh"
#include "shape.cuh"

namespace fusedops::portable {

// PReLU, which stands for no activation too, has loops without branches: by vectors where the output allows.
enum class Finish : int32_t { kVectors, kElements, kGeneral };

inline Finish finish_for(const Job& job) {
  const Epilogue& epilogue = job.epilogue;
  if (epilogue.activation != Activation::kPRelu || epilogue.c.data || epilogue.preactivation || job.b.up ||
      job.vectors_along_rows || (epilogue.out.col_stride != 1 && job.b.extent > 1)) {
    return Finish::kGeneral;
  }
  return job.out_layout == Layout::kRow && job.b.extent % 4 == 0 ? Finish::kVectors : Finish::kElements;
}

// Finishes the sums of kWidth neighbouring columns.
template <typename Out, int kWidth>
__device__ __forceinline__ void store_prelu(const Epilogue& epilogue, float (&v)[kWidth],
                                            const BiasAlpha (&vectors)[kWidth], bool exists, Out* target) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    v[i] = activate<Activation::kPRelu>(scale_and_bias(epilogue, v[i], vectors[i]), vectors[i].slope);
  }
  using Bits = Pack<Out, kWidth>;
  if constexpr (kWidth == 1) {
    store_if(exists, target, v[0]);
  } else {
    store_bits_if(exists, target, bits_as<typename Bits::Access>(Bits::rounded(v)));
  }
}

template <typename S>
class TileEpilogue {
  static constexpr int kVectorLength = std::max(S::kRows, S::kCols);
  static_assert(kVectorLength <= S::kThreads);

 public:
  struct Shared {
    typename S::Sums sums;
    BiasAlpha vectors[kVectorLength];
  };

  // Bias and alpha load while the products run, one of each for a thread.
  __device__ __forceinline__ TileEpilogue(const Job& job, const Tile& tile, Shared& shared)
      : job_(job), tile_(tile), shared_(shared) {
    const int64_t first = job.vectors_along_rows ? tile.row : tile.col;
    const int64_t last = (job.vectors_along_rows ? job.a.extent : job.b.extent) - 1;
    if (threadIdx.x < kVectorLength) {
      bits_.load(job.epilogue, tile.b_batch, [&](int) { return min(first + threadIdx.x, last); });
    }
  }

  // share(sums, first_row) writes the thread's accumulators, if they lie in the pass that starts there.
  template <typename Share>
  __device__ __forceinline__ void run(Finish finish, Share share) {
    BiasAlpha own[1];
    bits_.decode(job_.epilogue, own);
    if (threadIdx.x < kVectorLength) shared_.vectors[threadIdx.x] = own[0];
#pragma unroll 1
    for (int first_row = 0; first_row < S::kRows; first_row += S::kPassRows) {
      if (first_row > 0) __syncthreads();
      share(shared_.sums, first_row);
      __syncthreads();
      const int rows = min(tile_.row_end - tile_.row - first_row, int64_t{S::kPassRows});
      if (rarely(finish == Finish::kGeneral || tile_.padding)) {
        finish_generally(first_row, rows);
      } else if (S::kRows * S::kCols >= 4 * S::kThreads && finish == Finish::kVectors) {
        finish_prelu<4>(first_row, rows);
      } else {
        finish_prelu<1>(first_row, rows);
      }
    }
  }

 private:
  // The totals of kWidth neighbouring columns.
  template <int kWidth>
  __device__ __forceinline__ void join(float* v, int row, int col) const {
#pragma unroll
    for (int slice = 0; slice < S::kKSlices; ++slice) {
      Pack<float, kWidth> part;
      part.load(&shared_.sums[slice][row][col]);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) v[i] = slice ? v[i] + part[i] : part[i];
    }
  }

  // A thread finishes the same kWidth columns of every few rows.
  template <int kWidth>
  __device__ __forceinline__ void finish_prelu(int first_row, int rows) const {
    constexpr int kAcross = S::kCols / kWidth, kDown = S::kThreads / kAcross, kTurns = ceil_div(S::kPassRows, kDown);
    const int col = threadIdx.x % kAcross * kWidth, top = threadIdx.x / kAcross;
    if (tile_.col + col >= job_.b.extent) return;
    BiasAlpha vectors[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) vectors[i] = shared_.vectors[col + i];
    const Matrix& out = job_.epilogue.out;
    const auto store_as = [&](auto type) {
      using Out = decltype(type);
      Out* target = static_cast<Out*>(out.data) + tile_.out_batch * out.batch_stride +
                    (tile_.row + first_row + top) * out.row_stride + tile_.col + col;
#pragma unroll 8
      for (int turn = 0; turn < kTurns; ++turn, target += kDown * out.row_stride) {
        const int row = top + turn * kDown;
        float v[kWidth];
        join<kWidth>(v, row, col);
        store_prelu(job_.epilogue, v, vectors, row < rows, target);
      }
    };
    sizeof(typename S::T) == 4 || out.dtype == DType::kFloat32 ? store_as(float{}) : store_as(typename S::T{});
  }

  __device__ __forceinline__ void finish_generally(int first_row, int rows) const {
    constexpr int kPatchRows = S::kRows * S::kCols >= 16 * S::kThreads ? 4 : 1, kAcross = S::kCols / 4;
    const int halves = job_.b.up ? 2 : 1;  // a gated tile has the up product in its second half
    const int col = threadIdx.x * halves % kAcross / halves * 4;
    Patch<1, 0, kPatchRows, 1, 4> patch{tile_.out_batch, 0, tile_.col + col};
    patch.cols = min(job_.b.extent - patch.col, int64_t{4});
    if (patch.cols <= 0) return;
#pragma unroll 1
    for (int row = threadIdx.x * halves / kAcross * kPatchRows; row < rows;
         row += halves * S::kThreads / kAcross * kPatchRows) {
      patch.row = tile_.row + first_row + row, patch.rows = rows - row;
      const auto fetch = [&](float* values, int from) {
#pragma unroll
        for (int i = 0; i < kPatchRows; ++i) join<4>(values + 4 * i, row + i, from);
      };
      const BiasAlpha* vectors = shared_.vectors + (job_.vectors_along_rows ? first_row + row : col);
      const auto for_each_bias_alpha = [&](auto body) {
#pragma unroll
        for (int i = 0; i < 4 * kPatchRows; ++i) body(i, job_.vectors_along_rows ? vectors[i / 4] : vectors[i % 4]);
      };
      float v[4 * kPatchRows];
      fetch(v, col);
      finish_values</*kMayGate=*/true>(
          job_, patch, v, tile_.padding, for_each_bias_alpha, [&](auto& up) { fetch(up, col + S::kCols / 2); },
          [&](const auto& values, int part) { patch.store(job_, values, part); });
    }
  }

  const Job& job_;
  const Tile& tile_;
  Shared& shared_;
  VectorBits<1> bits_;
};

}  // namespace fusedops::portable
