// From a warp's sums to global memory. Warps work alone here: each has its own 16 rows and staging buffers.
//
// A step is 16 rows by kWidth columns. Value i of a lane lies in row lane / 4 + 8 * (i / 2 % 2) and in
// column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include "../finish.cuh"
#include "../launch.h"
#include "pipeline.cuh"

namespace fusedops::hopper {

struct Output {
  CUtensorMap maps[2];  // result and pre-activation
  bool staged;          // rows are dense, so stores go through a staging buffer
  bool bulk;            // and they are aligned, so the TMA unit can empty it
  bool plain;           // nothing but bias and PReLU or ReLU: the unrolled epilogue serves
};

template <typename S>
Status encode_output(Output& output, const Job& job, const Plan& plan) {
  const Epilogue& epilogue = job.epilogue;
  output.staged = S::kBuffers > 0 && !is_col_dense(job.out_layout);
  output.bulk = output.staged && job.out_layout == Layout::kRow;
  output.plain = output.staged && S::kCols >= 64 && plan.split == 1 && !job.terms_along_rows && !job.right.up &&
                 !job.offsets && !epilogue.c.data && !epilogue.preactivation &&
                 (epilogue.activation == Activation::kPRelu || epilogue.activation == Activation::kRelu);
  if (!output.bulk) return nullptr;
  const int row_bytes = output.plain ? 128 : 32 * size_of(epilogue.out.dtype);
  Matrix matrix = epilogue.out;
  const int64_t count = job.batch * plan.slices;
  FUSEDOPS_TRY(encode_map(output.maps[0], matrix, count, job.left.extent, job.right.extent, 16, row_bytes));
  matrix.data = epilogue.preactivation;
  return matrix.data ? encode_map(output.maps[1], matrix, count, job.left.extent, job.right.extent, 16, row_bytes)
                     : nullptr;
}

template <typename Mainloop, typename S = typename Mainloop::Shape>
class WarpEpilogue {
  using Sums = typename S::Sums;
  static constexpr int kWidth = S::kCols < 32 ? S::kCols : 32;  // of a step of the general epilogue
  static constexpr int kCount = kWidth / 2, kStepsPerBlock = S::kCols / kWidth, kSteps = S::kBlocks * kStepsPerBlock;

 public:
  __device__ WarpEpilogue(const Job& job, const Output& output, const Consumer<Mainloop>& consumer, int split, int rank)
      : job_(job), output_(output), consumer_(consumer), split_(split), rank_(rank) {}

  // Leaves this block's part of K where the others of the cluster can read it: in the stages, which are now idle.
  __device__ void share_sums(const Sums& sums) const {
    if constexpr (!S::kPingPong) {
      static_assert(S::kRows * S::kCols * 4 <= S::kStages * Mainloop::kStageBytes);
      sync_threads(1, S::kTeams * 128);
#pragma unroll
      for (int i = 0; i < kSteps * kCount; i += 4) {
        const float* v = &sums[i / (S::kCols / 2)][i % (S::kCols / 2)];
        shared_sums(0)[i / 4 * 32] = {v[0], v[1], v[2], v[3]};
      }
      sync_cluster();
    }
  }

  __device__ void run(const Sums& sums, const Tile& tile, const ColumnTerms* terms) {
    if constexpr (S::kCols >= 64) {
      if (output_.plain) {
        return with_element_type(job_.epilogue.out.dtype, [&](auto type) {
          if (job_.epilogue.activation == Activation::kPRelu) {
            run_plain<decltype(type), Activation::kPRelu>(sums, tile, terms);
          } else {
            run_plain<decltype(type), Activation::kRelu>(sums, tile, terms);
          }
        });
      }
    }
    // Not unrolled: every activation and way of storing then costs code for one step, not for the whole tile.
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      const int row = consumer_.warp_row() + step / kStepsPerBlock * 64, col = step % kStepsPerBlock * kWidth;
      Step place{*this, sums, corner(tile, row, col), step, terms + (job_.terms_along_rows ? row : col)};
      if (place.at.rows <= 0 || place.at.cols <= 0 || (job_.right.up && col >= S::kCols / 2)) continue;
      if (split() > 1 && (consumer_.warp * kSteps + step) % split_ != rank_) continue;
      float v[kCount];
      fetch(v, sums, step);
      finish_values(job_.epilogue, v, tile.padding, place);
    }
  }

  __device__ void drain() const {
    if (consumer_.lane == 0) await_store_reads<0>();
  }

 private:
  // A step's corner in the output, and how many rows and columns exist from there on.
  struct Window {
    int batch, row, col, rows, cols;
  };

  __device__ Window corner(const Tile& tile, int row, int col) const {
    row += int(tile.row), col += int(tile.col);
    return {tile.out_batch, row, col, int(tile.row_end) - row, int(job_.right.extent) - col};
  }

  __device__ int split() const { return S::kPingPong ? 1 : split_; }
  __device__ int row_of(int i) const { return consumer_.lane / 4 + i / 2 % 2 * 8; }
  __device__ int col_of(int i) const { return i / 4 * 8 + consumer_.lane % 4 * 2 + i % 2; }

  // What finish_values needs to know.
  struct Step {
    WarpEpilogue& warp;
    const Sums& sums;
    Window at;
    int index;
    const ColumnTerms* first_terms;

    __device__ bool inside(int i) const { return warp.row_of(i) < at.rows && warp.col_of(i) < at.cols; }
    __device__ ColumnTerms terms(int i) const {
      return first_terms[warp.job_.terms_along_rows ? warp.row_of(i) : warp.col_of(i)];
    }
    __device__ float add_c(float z, int i) const {
      if (!inside(i)) return z;
      return fusedops::add_c(warp.job_.epilogue, z, at.batch, at.row + warp.row_of(i), at.col + warp.col_of(i));
    }
    __device__ void gate(float (&v)[kCount]) const {
      if constexpr (can_gate(S::kCols)) {
        if (!warp.job_.right.up) return;
        float up[kCount];
        warp.fetch(up, sums, index + kStepsPerBlock / 2);
#pragma unroll
        for (int i = 0; i < kCount; ++i) v[i] *= up[i];
      }
    }
    __device__ void store(const float (&v)[kCount], bool preactivation) const {
      with_element_type(warp.job_.epilogue.out.dtype, [&](auto type) {
        using T = decltype(type);
        if constexpr (S::kBuffers > 0) {
          if (warp.output_.staged) return warp.template store_staged<T>(v, at, preactivation);
        }
        const Matrix& out = warp.job_.epilogue.out;
        T* first = warp.template target<T>(at, preactivation) + offset_of(out, 0, warp.row_of(0), warp.col_of(0));
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (inside(i)) first[offset_of(out, 0, i / 2 % 2 * 8, i / 4 * 8 + i % 2)] = from_float<T>(v[i]);
        }
      });
    }
  };

  template <typename T, Activation kActivation>
  __device__ __forceinline__ void run_plain(const Sums& sums, const Tile& tile, const ColumnTerms* terms) {
    constexpr int kPlainWidth = 128 / sizeof(T);
#pragma unroll
    for (int block = 0; block < S::kBlocks; ++block) {
#pragma unroll
      for (int col = 0; col < S::kCols; col += kPlainWidth) {
        const Window at = corner(tile, consumer_.warp_row() + block * 64, col);
        if (at.rows <= 0 || at.cols <= 0) break;
        float v[kPlainWidth / 2];
#pragma unroll
        for (int i = 0; i < kPlainWidth / 2; ++i) {
          const float4 pair = *reinterpret_cast<const float4*>(terms + col + col_of(i & ~3));
          const ColumnTerms own = i % 2 ? ColumnTerms{pair.z, pair.w} : ColumnTerms{pair.x, pair.y};
          v[i] = activate<kActivation>(scale_and_bias(job_.epilogue, sums[block][col / 2 + i], own), own.slope);
        }
        store_staged<T>(v, at, false);
      }
    }
  }

  __device__ float4* shared_sums(int step) const {
    return reinterpret_cast<float4*>(consumer_.shared.stages) + (consumer_.warp * kSteps + step) * kCount * 8 +
           consumer_.lane;
  }

  // The finished sums of a step: out of the registers, or joined from the cluster in the order of K.
  __device__ __forceinline__ void fetch(float (&v)[kCount], const Sums& sums, int step) const {
    if (split() == 1) return pick<0, kSteps>(v, sums, step);
#pragma unroll
    for (int i = 0; i < kCount; ++i) v[i] = 0.0f;
#pragma unroll 2
    for (int rank = 0; rank < split_; ++rank) {
      const uint32_t remote = in_block(shared_address(shared_sums(step)), rank);
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        const float4 part = load_from_cluster(remote + i * 128);
        v[i] += part.x, v[i + 1] += part.y, v[i + 2] += part.z, v[i + 3] += part.w;
      }
    }
  }

  // Registers cannot be indexed at run time, so branch to the step's own moves.
  template <int kFirst, int kEnd>
  static __device__ __forceinline__ void pick(float (&v)[kCount], const Sums& sums, int step) {
    if constexpr (kEnd - kFirst == 1) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        asm volatile("mov.f32 %0, %1;"
                     : "=f"(v[i])
                     : "f"(sums[kFirst / kStepsPerBlock][kFirst % kStepsPerBlock * kCount + i]));
      }
    } else if (step < (kFirst + kEnd) / 2) {
      pick<kFirst, (kFirst + kEnd) / 2>(v, sums, step);
    } else {
      pick<(kFirst + kEnd) / 2, kEnd>(v, sums, step);
    }
  }

  template <typename T>
  __device__ T* target(const Window& at, bool preactivation) const {
    const Epilogue& epilogue = job_.epilogue;
    return static_cast<T*>(preactivation ? epilogue.preactivation : epilogue.out.data) +
           offset_of(epilogue.out, at.batch, at.row, at.col);
  }

  template <typename T, int kValues>
  __device__ __forceinline__ void store_staged(const float (&v)[kValues], const Window& at, bool preactivation) {
    constexpr int kRowBytes = 2 * kValues * sizeof(T);
    const int lane = consumer_.lane;
    uint8_t* buffer = consumer_.shared.buffers + (consumer_.warp * S::kBuffers + buffer_) * kBufferBytes;
    if (lane == 0) await_store_reads<S::kBuffers - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kValues; i += sizeof(T) == 2 ? 8 : 2) {
      if constexpr (sizeof(T) == 2) {
        store_matrices(shared_address(buffer) + swizzled<kRowBytes>(lane % 16, i * 4 + lane / 16 * 16),
                       pack<T>(v[i], v[i + 1]), pack<T>(v[i + 2], v[i + 3]), pack<T>(v[i + 4], v[i + 5]),
                       pack<T>(v[i + 6], v[i + 7]));
      } else {
        *reinterpret_cast<float2*>(buffer + swizzled<kRowBytes>(row_of(i), col_of(i) * 4)) = {v[i], v[i + 1]};
      }
    }
    // The TMA unit clips at the edge of the tensor, but knows nothing of the end of a group.
    if (output_.bulk && (at.rows >= 16 || !job_.offsets)) {
      fence_for_bulk_copy();
      __syncwarp();
      if (lane == 0) store_box(output_.maps[preactivation], {at.col, at.row, at.batch}, shared_address(buffer));
      if (++buffer_ == S::kBuffers) buffer_ = 0;
      return;
    }
    __syncwarp();
    T* line = target<T>(at, preactivation) + lane;
#pragma unroll 4
    for (int row = 0; row < 16; ++row, line += job_.epilogue.out.row_stride) {
#pragma unroll
      for (int col = 0; col < 2 * kValues; col += 32) {
        const T value = *reinterpret_cast<const T*>(buffer + swizzled<kRowBytes>(row, (col + lane) * sizeof(T)));
        if (row < at.rows && col + lane < at.cols) line[col] = value;
      }
    }
  }

  const Job& job_;
  const Output& output_;
  const Consumer<Mainloop>& consumer_;
  const int split_, rank_;
  int buffer_ = 0;
};

}  // namespace fusedops::hopper
