// The 16x16 matrix instruction of each architecture, behind one interface.
//
// It multiplies 16 lines of each operand's LDS tile. The product's columns take the instruction's first operand, so
// a lane ends up with several columns of row `lane % 16`. Both operands order k alike, so a lane reads whole chunks.
#pragma once

#include "lds_layout.h"
#include "target.h"

namespace fusedops::rocm {

constexpr int kFragment = 16;  // lines
constexpr int kLaneSums = kFragment * kFragment / kWaveSize;

using Sums = Lanes<float, kLaneSums>;

// The column, within its fragment, of a lane's i-th sum.
__host__ __device__ constexpr int column_of_sum(int lane, int i) {
  return FUSEDOPS_RDNA == 3 ? 2 * i + lane / kFragment : lane / kFragment * kLaneSums + i;
}

__device__ __forceinline__ Chunk read_chunk(const char* tile, int fragment_line, int line, int chunk) {
  // Fragments start at multiples of 16 lines, so all of them share the lane's part of the address.
  const int offset = lds_offset(line, chunk * kPackBytes) ^ lds_offset(fragment_line % 32, 0);
  return *reinterpret_cast<const Chunk*>(tile + fragment_line / 32 * 32 * kLineBytes + offset);
}

template <typename T>
struct MatrixCore {
  // On RDNA3 both halves of a wave hold all of a step's k. Elsewhere each group of 16 lanes holds a chunk of it.
  static constexpr int kStepChunks = kWaveSize / kFragment;
  static constexpr int kLaneChunks = FUSEDOPS_RDNA == 3 ? 2 : 1;

  struct Fragment {
    Chunk chunks[kLaneChunks];
  };

  __host__ __device__ static constexpr int first_chunk(int step, int lane) {
    return step * kStepChunks + (FUSEDOPS_RDNA == 3 ? 0 : lane / kFragment);
  }

  __device__ __forceinline__ static Fragment read_rows(const char* tile, int line, int step, int lane) {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < kLaneChunks; ++i) {
      fragment.chunks[i] = read_chunk(tile, line, lane % kFragment, first_chunk(step, lane) + i);
    }
    return fragment;
  }

  __device__ __forceinline__ static Fragment read_columns(const char* tile, int line, int step, int lane) {
    return read_rows(tile, line, step, lane);
  }

  __device__ __forceinline__ static void multiply(Sums& sums, const Fragment& rows, const Fragment& columns) {
    constexpr bool kIsFloat16 = std::is_same_v<T, __half>;
    const auto apply = [&](auto operand, auto instruction) {
      struct Operands {
        decltype(operand) parts[sizeof(Fragment) / sizeof(operand)];
      };
      const Operands a = bits_as<Operands>(columns), b = bits_as<Operands>(rows);
#pragma unroll
      for (size_t i = 0; i < sizeof(Fragment) / sizeof(operand); ++i) sums = instruction(a.parts[i], b.parts[i], sums);
    };
#define FUSEDOPS_WMMA(Element, count, name) \
  apply(Lanes<Element, count>{}, [](auto a, auto b, Sums c) { return __builtin_amdgcn_wmma_f32_##name(a, b, c); })
#define FUSEDOPS_MFMA(Element, count, name) \
  apply(Lanes<Element, count>{},            \
        [](auto a, auto b, Sums c) { return __builtin_amdgcn_mfma_f32_##name(a, b, c, 0, 0, 0); })
#if FUSEDOPS_RDNA == 3
    kIsFloat16 ? FUSEDOPS_WMMA(_Float16, 16, 16x16x16_f16_w32) : FUSEDOPS_WMMA(short, 16, 16x16x16_bf16_w32);
#elif FUSEDOPS_RDNA == 4
    kIsFloat16 ? FUSEDOPS_WMMA(_Float16, 8, 16x16x16_f16_w32_gfx12) : FUSEDOPS_WMMA(short, 8, 16x16x16_bf16_w32_gfx12);
#else
    if constexpr (sizeof(T) == 4) return multiply_as_float(sums, rows, columns);
#ifdef __gfx950__
    kIsFloat16 ? FUSEDOPS_MFMA(_Float16, 8, 16x16x32_f16) : FUSEDOPS_MFMA(__bf16, 8, 16x16x32_bf16);
#else
    kIsFloat16 ? FUSEDOPS_MFMA(_Float16, 4, 16x16x16f16) : FUSEDOPS_MFMA(short, 4, 16x16x16bf16_1k);
#endif
#endif
#undef FUSEDOPS_WMMA
#undef FUSEDOPS_MFMA
  }

#if !FUSEDOPS_RDNA
  // The float32 instruction. It keeps subnormals on every architecture.
  __device__ __forceinline__ static void multiply_as_float(Sums& sums, const Fragment& rows, const Fragment& columns) {
    using Values = Pack<T, kPackWidth<T>>;
    const Values a = bits_as<Values>(columns), b = bits_as<Values>(rows);
#pragma unroll
    for (int i = 0; i < kPackWidth<T>; ++i) sums = __builtin_amdgcn_mfma_f32_16x16x4f32(a[i], b[i], sums, 0, 0, 0);
  }
#endif
};

#if FUSEDOPS_RDNA
// RDNA has no float32 matrix instruction: each lane reads the columns of its own sums and uses the vector unit.
template <>
struct MatrixCore<float> {
  static constexpr int kStepChunks = 1;

  using Fragment = Lanes<float, 4>;
  struct Columns {
    Fragment values[kLaneSums];
  };

  __device__ __forceinline__ static Fragment read_rows(const char* tile, int line, int step, int lane) {
    return bits_as<Fragment>(read_chunk(tile, line, lane % kFragment, step));
  }

  __device__ __forceinline__ static Columns read_columns(const char* tile, int line, int step, int lane) {
    __builtin_amdgcn_sched_barrier(0);  // reading every fragment ahead would overflow the registers
    Columns columns;
#pragma unroll
    for (int i = 0; i < kLaneSums; ++i) {
      columns.values[i] = bits_as<Fragment>(read_chunk(tile, line, column_of_sum(lane, i), step));
    }
    return columns;
  }

  __device__ __forceinline__ static void multiply(Sums& sums, const Fragment& rows, const Columns& columns) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int i = 0; i < kLaneSums; ++i) sums[i] = fmaf(columns.values[i][k], rows[k], sums[i]);
    }
  }
};
#endif

}  // namespace fusedops::rocm
