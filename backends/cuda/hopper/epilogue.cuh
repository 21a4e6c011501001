// From a warp's sums to global memory. Warps work alone here: each has its own 16 rows and staging buffers.
//
// A step is 16 rows by some columns. Value i of a lane lies in row lane / 4 + 8 * (i / 2 % 2) and in
// column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include "../finish.cuh"
#include "../launch.h"
#include "pipeline.cuh"
#include "unrolled.h"

namespace fusedops::hopper {

struct Output {
  CUtensorMap maps[2];  // result and pre-activation
  bool staged;          // rows are dense, so stores go through a staging buffer
  bool bulk;            // and they are aligned, so the TMA unit can empty it
  int unrolled;         // index into kUnrolled, or -1
};

template <typename S>
Status encode_output(Output& output, const Job& job, const Plan& plan) {
  const Epilogue& epilogue = job.epilogue;
  output.staged = S::kBuffers > 0 && !is_col_dense(job.out_layout);
  output.bulk = output.staged && job.out_layout == Layout::kRow;
  const Unrolled wanted{epilogue.activation,
                        is_col_dense(job.out_layout) ? Store::kTransposed
                        : output.bulk                ? Store::kBulk
                                                     : Store::kCopied,
                        epilogue.preactivation != nullptr, job.right.up != nullptr};
  // Terms of an unrolled epilogue run along the output's dense axis. Of groups it knows only how to end them.
  const bool terms_fit = wanted.store == Store::kTransposed
                             ? job.terms_along_rows || !(epilogue.bias.data || epilogue.alpha.data)
                             : !job.terms_along_rows;
  const bool usual =
      plan.split == 1 && !epilogue.c.data && terms_fit && (!job.offsets || wanted == kUnrolled[kBulkForm]);
  output.unrolled = usual ? find_unrolled(wanted, S::kCols, S::kTeams, S::kBuffers, size_of(epilogue.out.dtype)) : -1;
  if (!output.bulk) return nullptr;
  const int row_bytes = output.unrolled >= 0 ? 128 : 32 * size_of(epilogue.out.dtype);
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

  __device__ void run(const Sums& sums, const Window& tile, bool padding, const ColumnTerms* terms) {
    const Window own = tile.moved(consumer_.warp_row(), 0);
    if (own.rows <= 0) return;
    int form = output_.unrolled;
    if (form == kBulkForm && job_.offsets && (own.rows < S::kBlocks * 64 - 48 || padding)) form = kCopiedForm;
    if (form >= 0) {
      return with_element_type(job_.epilogue.out.dtype,
                               [&](auto type) { run_unrolled<decltype(type), 0>(form, sums, own, padding, terms); });
    }
    // The blocks of a cluster deal the steps out among them.
    const int first = split() > 1 ? (rank_ + consumer_.warp * kSteps * (split() - 1)) % split() : 0;
    // Not unrolled: every activation and way of storing then costs code for one step, not for the whole tile.
#pragma unroll 1
    for (int step = first; step < kSteps; step += split()) {
      const int row = step / kStepsPerBlock * 64, col = step % kStepsPerBlock * kWidth;
      const Window at = own.moved(row, col);
      if (at.rows <= 0 || at.cols <= 0) continue;
      const auto patch = lane_patch<kWidth>(at);
      float v[kCount];
      fetch(v, sums, step);
      const auto for_each_term = [&](auto body) {
        if (!job_.terms_along_rows) return for_each_column_term<kCount>(terms + col, body);
        const ColumnTerms* of_row = terms + consumer_.warp_row() + row + consumer_.lane / 4;
#pragma unroll
        for (int i = 0; i < kCount; ++i) body(i, of_row[patch.row_of(i)]);
      };
      const auto gate = [&](float (&values)[kCount]) {
        if constexpr (can_gate(S::kCols)) {
          if (!job_.right.up) return;
          float up[kCount];
          fetch(up, sums, step + kStepsPerBlock / 2);
#pragma unroll
          for (int i = 0; i < kCount; ++i) values[i] *= up[i];
        }
      };
      const auto store = [&](const float (&values)[kCount], bool preactivation) {
        if constexpr (S::kBuffers > 0) {
          if (output_.staged) {
            with_element_type(job_.epilogue.out.dtype, [&](auto type) {
              using T = decltype(type);
              // The TMA unit clips at the edge of the tensor, but knows nothing of the end of a group.
              store_staged<T>(values, at, preactivation, output_.bulk && (at.rows >= 16 || !job_.offsets));
            });
            return;
          }
        }
        patch.store(job_, values, preactivation);
      };
      finish_values(job_.epilogue, patch, v, padding, for_each_term, gate, store);
    }
  }

  __device__ void drain() const { await_store_reads<0>(); }

 private:
  __device__ int split() const { return S::kPingPong ? 1 : split_; }

  template <int kValues, typename Body>
  __device__ __forceinline__ void for_each_column_term(const ColumnTerms* terms, Body body) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const float4 pair = *reinterpret_cast<const float4*>(terms + i / 4 * 8 + consumer_.lane % 4 * 2);
      body(i, i % 2 ? ColumnTerms{pair.z, pair.w} : ColumnTerms{pair.x, pair.y});
    }
  }

  template <typename T, int kIndex>
  __device__ __forceinline__ void run_unrolled(int form, const Sums& sums, const Window& own, bool padding,
                                               const ColumnTerms* terms) {
    if constexpr (kIndex < kUnrolledCount) {
      constexpr Unrolled kForm = kUnrolled[kIndex];
      if constexpr (has_unrolled(kForm, S::kCols, S::kTeams, S::kBuffers, sizeof(T))) {
        if (form == kIndex) {
          if constexpr (kForm.store == Store::kTransposed) {
            return run_transposed<T, kForm.activation>(sums, own, terms);
          } else {
            return run_staged<T, kIndex>(sums, own, padding, terms);
          }
        }
      }
      run_unrolled<T, kIndex + 1>(form, sums, own, padding, terms);
    }
  }

  template <typename T, int kIndex>
  __device__ __forceinline__ void run_staged(const Sums& sums, const Window& own, bool padding,
                                             const ColumnTerms* terms) {
    constexpr Unrolled kForm = kUnrolled[kIndex];
    constexpr bool kBulk = kForm.store == Store::kBulk, kGated = kForm.gated;
    constexpr Activation kActivation = kForm.activation;
    constexpr int kValues = 64 / sizeof(T), kPerBlock = S::kCols / (kForm.gated ? 4 : 2) / kValues;
#pragma unroll
    for (int step = 0; step < S::kBlocks * kPerBlock; ++step) {
      const int block = step / kPerBlock, col = step % kPerBlock * 2 * kValues;
      const Window at = own.moved(block * 64, col);
      float v[kValues];
      for_each_column_term<kValues>(terms + col, [&](int i, ColumnTerms column) {
        v[i] = scale_and_bias(job_.epilogue, sums[block][col / 2 + i], column);
      });
      if (kForm.saves_preactivation) store_staged<T>(v, at, true, kBulk);
      for_each_column_term<kValues>(terms + col, [&](int i, ColumnTerms column) {
        v[i] = activate<kActivation, T>(v[i], column.slope);
        if constexpr (kGated) v[i] *= sums[block][S::kCols / 4 + col / 2 + i];
      });
      if (!kBulk && padding) clear(v);
      store_staged<T>(v, at, false, kBulk);
    }
  }

  template <typename T, Activation kActivation>
  __device__ __forceinline__ void run_transposed(const Sums& sums, const Window& own, const ColumnTerms* terms) {
    const Epilogue& epilogue = job_.epilogue;
    const Matrix out{epilogue.out.data, epilogue.out.batch_stride, 1, epilogue.out.col_stride};
#pragma unroll
    for (int block = 0; block < S::kBlocks; ++block) {
      const auto patch = lane_patch<S::kCols>(own.moved(block * 64, 0));
      const ColumnTerms* first = terms + consumer_.warp_row() + block * 64 + consumer_.lane / 4;
      const ColumnTerms of_row[2] = {first[0], first[8]};
      patch.walk(out, static_cast<T*>(out.data), [&](int i, T* target, bool exists) {
        const ColumnTerms row = of_row[i / 2 % 2];
        store_if(exists, target, activate<kActivation, T>(scale_and_bias(epilogue, sums[block][i], row), row.slope));
      });
    }
  }

  template <int kCols>
  __device__ Patch<kCols / 8, 8, 2, 8, 2> lane_patch(const Window& step) const {
    const Window corner = step.moved(consumer_.lane / 4, consumer_.lane % 4 * 2);
    return {corner.batch, corner.row, corner.col, corner.rows, corner.cols};
  }

  __device__ float4* shared_sums(int step) const {
    return reinterpret_cast<float4*>(consumer_.shared.stages) + (consumer_.warp * kSteps + step) * kCount * 8 +
           consumer_.lane;
  }

  // The finished sums of a step: out of the registers, or joined from the cluster in the order of K.
  __device__ __forceinline__ void fetch(float (&v)[kCount], const Sums& sums, int step) const {
    if (split() == 1) return pick<0, kSteps>(v, sums, step);
    constexpr int kAtOnce = S::kCols <= 64 || (S::kCols <= 128 && S::kTeams == 2) ? 4 : 2;  // as registers allow
#pragma unroll
    for (int i = 0; i < kCount; ++i) v[i] = 0.0f;
#pragma unroll 1
    for (int first = 0; first < split(); first += kAtOnce) {
      float4 parts[kAtOnce][kCount / 4] = {};
#pragma unroll
      for (int rank = 0; rank < kAtOnce; ++rank) {
        if (first + rank >= split()) break;
        const uint32_t remote = in_block(shared_address(shared_sums(step)), first + rank);
#pragma unroll
        for (int i = 0; i < kCount / 4; ++i) parts[rank][i] = load_from_cluster(remote + i * 512);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kCount; ++i) v[i % kCount] += (&parts[i / kCount][i % kCount / 4].x)[i % 4];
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

  // Writes a step to the next staging buffer, in swizzled rows, and sends it on its way.
  template <typename T, int kValues>
  __device__ __forceinline__ void store_staged(const float (&v)[kValues], const Window& at, bool preactivation,
                                               bool bulk) {
    constexpr int kBytes = sizeof(T), kRowBytes = 2 * kValues * kBytes;
    const int lane = consumer_.lane;
    uint8_t* buffer = consumer_.shared.buffers + (consumer_.warp * S::kBuffers + buffer_) * kBufferBytes;
    if constexpr (kBytes == 2) {
      uint32_t pairs[kValues / 2];
#pragma unroll
      for (int i = 0; i < kValues / 2; ++i) pairs[i] = pack<T>(v[2 * i], v[2 * i + 1]);
      const uint32_t row = shared_address(buffer) + swizzled<kRowBytes>(lane % 16, lane / 16 * 16);
      await_buffer();
#pragma unroll
      for (int i = 0; i < kValues / 2; i += 4)
        store_matrices(row ^ i * 8, pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]);
    } else {
      const uint32_t first = shared_address(buffer) + swizzled<kRowBytes>(lane / 4, lane % 4 * 8);
      await_buffer();
#pragma unroll
      for (int i = 0; i < kValues; i += 2) store_pair((first ^ i / 4 * 32) + i / 2 % 2 * 8 * kRowBytes, v[i], v[i + 1]);
    }
    if (bulk) {
      fence_for_bulk_copy();
      __syncwarp();
      store_box(output_.maps[preactivation], {at.col, at.row, at.batch}, shared_address(buffer));
      buffer_ = (buffer_ + 1) % S::kBuffers;
    } else {
      __syncwarp();
      copy_out<std::conditional_t<kBytes == 2, uint16_t, uint32_t>, kRowBytes>(buffer, at, preactivation);
    }
  }

  __device__ void await_buffer() const {
    await_store_reads<S::kBuffers - 1>();
    __syncwarp();
  }

  // Empties a buffer into rows of any alignment, the lanes side by side along each.
  template <typename Element, int kRowBytes>
  __device__ __forceinline__ void copy_out(const uint8_t* buffer, const Window& at, bool preactivation) const {
    const Epilogue& epilogue = job_.epilogue;
    const int lane = consumer_.lane;
    Element* line = static_cast<Element*>(preactivation ? epilogue.preactivation : epilogue.out.data) +
                    at.batch * epilogue.out.batch_stride + at.row * epilogue.out.row_stride + at.col + lane;
    constexpr int kPerLane = kRowBytes / sizeof(Element) / 32, kAtOnce = 4;
#pragma unroll 1
    for (int first = 0; first < (at.cols > 0 ? min(at.rows, 16) : 0); first += kAtOnce) {
      Element values[kAtOnce * kPerLane];
#pragma unroll
      for (int i = 0; i < kAtOnce * kPerLane; ++i) {
        const uint32_t byte = (i % kPerLane * 32 + lane) * sizeof(Element);
        values[i] = *reinterpret_cast<const Element*>(buffer + swizzled<kRowBytes>(first + i / kPerLane, byte));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kPerLane; ++i) {
        if (first + i / kPerLane < at.rows && i % kPerLane * 32 + lane < at.cols) line[i % kPerLane * 32] = values[i];
        if (i % kPerLane == kPerLane - 1) line += epilogue.out.row_stride;
      }
    }
  }

  const Job& job_;
  const Output& output_;
  const Consumer<Mainloop>& consumer_;
  const int split_, rank_;
  uint32_t buffer_ = 0;
};

}  // namespace fusedops::hopper
