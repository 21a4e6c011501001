// From a warp's accumulators to global memory. Warps work alone here: each has its own 16 rows and staging buffers.
#pragma once

#include "../finish.cuh"
#include "output.h"
#include "staged_store.cuh"

namespace fusedops::hopper {

template <typename Mainloop, typename S = typename Mainloop::Shape>
class WarpEpilogue {
  using Accumulators = typename S::Accumulators;
  static constexpr int kWidth = S::kCols < 32 ? S::kCols : 32;  // of a step of the general epilogue
  static constexpr int kCount = kWidth / 2, kStepsPerBlock = S::kCols / kWidth, kSteps = S::kBlocks * kStepsPerBlock;
  static constexpr bool kMayReadUp = needs_of(S::kSpec.family).up_from_memory;

 public:
  __device__ WarpEpilogue(const Job& job, const Output& output, const Consumer<Mainloop>& consumer)
      : job_(job), output_(output), consumer_(consumer) {}

  // `own` is this warp's part of the tile, or the piece of that which lies at the front of `acc`.
  __device__ __forceinline__ void run(const Accumulators& acc, const Window& own, bool padding,
                                      const BiasAlpha* vectors) {
    const int form = padding ? -1 : output_.unrolled;
    if (rarely(form < 0 || !output_.whole_tiles)) run_general(acc, own, padding, vectors, form >= 0);
    // A switch, since each link of a chain of tests would be a jump to code that is not in cache yet.
    static_assert(kUnrolledCount <= 16);
#define FUSEDOPS_CASE(INDEX)                                                          \
  case INDEX:                                                                         \
    if constexpr (INDEX < 3 * kUnrolledCount) run_unrolled<INDEX>(acc, own, vectors); \
    break
#define FUSEDOPS_4_CASES(I) \
  FUSEDOPS_CASE(I);         \
  FUSEDOPS_CASE(I + 1);     \
  FUSEDOPS_CASE(I + 2);     \
  FUSEDOPS_CASE(I + 3)
#define FUSEDOPS_16_CASES(I) \
  FUSEDOPS_4_CASES(I);       \
  FUSEDOPS_4_CASES(I + 4);   \
  FUSEDOPS_4_CASES(I + 8);   \
  FUSEDOPS_4_CASES(I + 12)
    switch (3 * form + int(job_.epilogue.out.dtype)) {
      FUSEDOPS_16_CASES(0);
      FUSEDOPS_16_CASES(16);
      FUSEDOPS_16_CASES(32);
    }
#undef FUSEDOPS_16_CASES
#undef FUSEDOPS_4_CASES
#undef FUSEDOPS_CASE
  }

  __device__ void drain() const { tma_store_wait_read<0>(); }

 private:
  // Not unrolled: every activation and way of storing then costs code for one step, not for the whole tile.
  __device__ __forceinline__ void run_general(const Accumulators& acc, const Window& own, bool padding,
                                              const BiasAlpha* vectors, bool edges_only) {
    const int whole_cols = edges_only ? own.cols & -(128 / size_of(job_.epilogue.out.dtype)) : 0;
    if (whole_cols == own.cols && own.rows >= S::kBlocks * 64 - 48) return;
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      const int row = step / kStepsPerBlock * 64, col = step % kStepsPerBlock * kWidth;
      const Window at = own.moved(row, col);
      if (at.rows <= 0 || at.cols <= 0 || (at.rows >= 16 && col < whole_cols)) continue;
      const auto patch = lane_patch<kWidth>(at);
      float v[kCount];
      pick<0, kSteps>(v, acc, step);
      const auto for_each_bias_alpha = [&](auto body) {
        if (job_.vectors_along_rows) return for_each_by_row<kCount>(vectors + row, body);
        for_each_by_column<kCount>(vectors + col, body);
      };
      const auto fetch_up = [&](float (&up)[kCount]) { pick<0, kSteps>(up, acc, step + kStepsPerBlock / 2); };
      const auto store = [&](float (&values)[kCount], int part) {
        if (kMayReadUp && job_.up_in_memory) multiply_by_up(job_.epilogue.out, patch, values);
        if constexpr (S::kBuffers > 0) {
          if (output_.staged) {
            with_element_type(job_.epilogue.out.dtype, [&](auto type) {
              using T = decltype(type);
              // The maps suit the steps of the unrolled form, if there is one.
              if (output_.bulk && output_.unrolled < 0) return stage_for_bulk<T>(values, at, part), send();
              copy_elements<Bits<T>, kWidth * sizeof(T)>(stage_for_copy<T>(values), corner<T>(at, part),
                                                         job_.epilogue.out.row_stride, at, consumer_.lane);
            });
            return;
          }
        }
        patch.store(job_, values, part);
      };
      finish_values<can_gate(S::kCols)>(job_, patch, v, padding, for_each_bias_alpha, fetch_up, store);
    }
  }

  template <typename T>
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

  template <int kValues, typename Body>
  __device__ __forceinline__ void for_each_by_row(const BiasAlpha* vectors, Body body) const {
    const BiasAlpha* first = vectors + consumer_.warp_row() + consumer_.lane / 4;
    const BiasAlpha of_row[2] = {first[0], first[8]};
#pragma unroll
    for (int i = 0; i < kValues; ++i) body(i, of_row[i / 2 % 2]);
  }

  template <int kValues, typename Body>
  __device__ __forceinline__ void for_each_by_column(const BiasAlpha* vectors, Body body) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const float4 pair = *reinterpret_cast<const float4*>(vectors + i / 4 * 8 + consumer_.lane % 4 * 2);
      body(i, i % 2 ? BiasAlpha{pair.z, pair.w} : BiasAlpha{pair.x, pair.y});
    }
  }

  template <int kCase>
  __device__ __forceinline__ void run_unrolled(const Accumulators& acc, const Window& own, const BiasAlpha* vectors) {
    constexpr Unrolled kForm = kUnrolled[kCase / 3];
    constexpr DType kType = DType(kCase % 3);
    using T = std::conditional_t<kType == DType::kFloat32, float,
                                 std::conditional_t<kType == DType::kFloat16, __half, __nv_bfloat16>>;
    if constexpr (has_unrolled(kForm, S::kSpec, sizeof(T))) {
      if constexpr (kForm.store == Store::kTransposed) {
        run_transposed<T, kForm.activation, kForm.reads_up>(acc, own, vectors);
      } else {
        run_staged<T, kCase / 3>(acc, own, vectors);
      }
    }
  }

  template <typename T, int kIndex>
  __device__ __forceinline__ void run_staged(const Accumulators& acc, const Window& own, const BiasAlpha* vectors) {
    constexpr Unrolled kForm = kUnrolled[kIndex];
    constexpr bool kBulk = kForm.store == Store::kBulk, kGated = kForm.gated;
    constexpr Activation kActivation = kForm.activation;
    constexpr int kValues = 64 / sizeof(T), kPerBlock = S::kCols / (kForm.gated ? 4 : 2) / kValues;
    constexpr bool kRowVectors = kForm.vectors_along_rows;
    const int64_t row_stride = job_.epilogue.out.row_stride;
#pragma unroll
    for (int block = 0; block < S::kBlocks; ++block) {
      const RowShifter<Bits<T>> shifter(corner<T>(own.moved(block * 64, 0), kResult), row_stride, consumer_.lane);
#pragma unroll
      for (int step = 0; step < kPerBlock; ++step) {
        const int col = step * 2 * kValues;
        const Window at = own.moved(block * 64, col);
        if (!kBulk && (at.rows < 16 || at.cols < 2 * kValues)) break;
        // A step past a piece from a cluster's join is worked out though not stored, and may lie past `vectors`.
        const BiasAlpha* column_vectors = vectors + (S::kPingPong || step == 0 || at.cols > 0 ? col : 0);
        const auto for_each_bias_alpha = [&](auto body) {
          kRowVectors ? for_each_by_row<kValues>(vectors + block * 64, body)
                      : for_each_by_column<kValues>(column_vectors, body);
        };
        float v[kValues];
        for_each_bias_alpha([&](int i, BiasAlpha bias_alpha) {
          v[i] = scale_and_bias(job_.epilogue, acc[block][col / 2 + i], bias_alpha);
        });
        const auto finish = [&] {
          for_each_bias_alpha([&](int i, BiasAlpha bias_alpha) {
            v[i] = activate<kActivation, T>(v[i], bias_alpha.slope);
            if constexpr (kGated) v[i] *= acc[block][S::kCols / 4 + col / 2 + i];
          });
        };
        if (!kForm.saves_preactivation) finish();
        // Leaving only here keeps the arithmetic ahead of the wait for a buffer.
        if (kBulk) pin(v);
        if (kBulk && step > 0 && at.cols <= 0) break;
        // With buffers to spare, a step is sent only once the next is worked out, when its writes have long landed.
        bool first = block == 0 && step == 0;
        const auto store_bulk = [&](const float (&values)[kValues], int part) {
          if (S::kBuffers > 1 && !first) send();
          stage_for_bulk<T>(values, at, part);
          if (S::kBuffers == 1) send();
          first = false;
        };
        if constexpr (kForm.saves_preactivation) {
          store_bulk(v, kPreactivation);
          if constexpr (kGated)
            store_bulk(reinterpret_cast<const float (&)[kValues]>(acc[block][S::kCols / 4 + col / 2]), kUpProduct);
          finish();
        }
        kBulk ? store_bulk(v, kResult) : shifter.copy(stage_for_copy<T>(v), step);
      }
    }
    if (kBulk && S::kBuffers > 1) send();
  }

  template <typename T, Activation kActivation, bool kReadsUp>
  __device__ __forceinline__ void run_transposed(const Accumulators& acc, const Window& own, const BiasAlpha* vectors) {
    constexpr int kRunCols = S::kCols < 64 ? S::kCols : 64;
    const Epilogue& epilogue = job_.epilogue;
    const Matrix out{epilogue.out.data, epilogue.out.batch_stride, 1, epilogue.out.col_stride};
#pragma unroll
    for (int block = 0; block < S::kBlocks; ++block) {
#pragma unroll
      for (int col = 0; col < S::kCols; col += kRunCols) {
        const Window at = own.moved(block * 64, col);
        if (col > 0 && at.cols <= 0) break;
        float v[kRunCols / 2];
        for_each_by_row<kRunCols / 2>(vectors + block * 64, [&](int i, BiasAlpha bias_alpha) {
          v[i] =
              activate<kActivation, T>(scale_and_bias(epilogue, acc[block][col / 2 + i], bias_alpha), bias_alpha.slope);
        });
        if constexpr (kReadsUp) multiply_by_up(out, lane_patch<kRunCols>(at), v);
        if constexpr (sizeof(T) == 4) {
          lane_patch<kRunCols>(at).walk(out, static_cast<T*>(out.data),
                                        [&](int i, T* target, bool exists) { store_if(exists, target, v[i]); });
        } else {
          store_columns(out, static_cast<T*>(out.data), v, at);
        }
      }
    }
  }

  template <typename Patch>
  __device__ __forceinline__ void multiply_by_up(const Matrix& out, const Patch& patch,
                                                 float (&v)[Patch::kCount]) const {
    patch.walk(out, job_.up_in_memory, [&](int i, const float* up, bool exists) { v[i] *= load_if(exists, up); });
  }

  // The lanes trade values until each has four rows of one column, so that every store fills whole sectors.
  template <typename T, int kValues>
  __device__ __forceinline__ void store_columns(const Matrix& out, T* data, const float (&v)[kValues],
                                                const Window& at) const {
    const int lane = consumer_.lane;
    const bool lower = lane % 2;
    const Window corner = at.moved(lower * 8 + lane % 4 / 2 * 4, lane / 4);
    const Patch<kValues / 4, 8, 1, 0, 1> patch{corner.batch, corner.row, corner.col, corner.rows, corner.cols};
    patch.walk(out, data, [&](int i, T* target, bool exists) {
      const uint32_t above = movmatrix_trans(pack<T>(v[4 * i], v[4 * i + 1]));
      const uint32_t below = movmatrix_trans(pack<T>(v[4 * i + 2], v[4 * i + 3]));
      const uint32_t traded = __shfl_xor_sync(kWholeWarp, lower ? above : below, 1);
      store_bits_if(exists, target, uint2{lower ? traded : above, lower ? below : traded});
    });
  }

  template <int kCols>
  __device__ Patch<kCols / 8, 8, 2, 8, 2> lane_patch(const Window& step) const {
    const Window corner = step.moved(consumer_.lane / 4, consumer_.lane % 4 * 2);
    return {corner.batch, corner.row, corner.col, corner.rows, corner.cols};
  }

  // Registers cannot be indexed at run time, so branch to the step's own moves.
  template <int kFirst, int kEnd>
  static __device__ __forceinline__ void pick(float (&v)[kCount], const Accumulators& acc, int step) {
    if constexpr (kEnd - kFirst == 1) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        asm volatile("mov.f32 %0, %1;"
                     : "=f"(v[i])
                     : "f"(acc[kFirst / kStepsPerBlock][kFirst % kStepsPerBlock * kCount + i]));
      }
    } else if (step < (kFirst + kEnd) / 2) {
      pick<kFirst, (kFirst + kEnd) / 2>(v, acc, step);
    } else {
      pick<(kFirst + kEnd) / 2, kEnd>(v, acc, step);
    }
  }

  template <typename T>
  __device__ Bits<T>* corner(const Window& at, int part) const {
    const Epilogue& epilogue = job_.epilogue;
    return static_cast<Bits<T>*>(data_of(job_, part)) + at.batch * epilogue.out.batch_stride +
           at.row * epilogue.out.row_stride + at.col;
  }

  template <typename T, int kValues>
  __device__ __forceinline__ uint8_t* stage(const float (&v)[kValues]) const {
    uint8_t* buffer = consumer_.shared.buffers + (consumer_.warp * S::kBuffers + buffer_) * kBufferBytes;
    stage_step<T>(buffer, v, consumer_.lane, [] {
      tma_store_wait_read<S::kBuffers - 1>();
      __syncwarp();
    });
    return buffer;
  }

  template <typename T, int kValues>
  __device__ __forceinline__ const uint8_t* stage_for_copy(const float (&v)[kValues]) const {
    const uint8_t* buffer = stage<T>(v);
    __syncwarp();
    return buffer;
  }

  template <typename T, int kValues>
  __device__ __forceinline__ void stage_for_bulk(const float (&v)[kValues], const Window& at, int part) {
    staged_ = {shared_address(stage<T>(v)), part, {at.col, at.row, at.batch}};
  }

  __device__ __forceinline__ void send() {
    fence_proxy_async();
    __syncwarp();
    tma_store(output_.maps[staged_.part], staged_.corner, staged_.address);
    buffer_ = (buffer_ + 1) % S::kBuffers;
  }

  const Job& job_;
  const Output& output_;
  const Consumer<Mainloop>& consumer_;
  uint32_t buffer_ = 0;
  struct {
    uint32_t address;
    int part;
    Corner corner;
  } staged_;
};

}  // namespace fusedops::hopper
