// The warpgroup matrix instruction: d[64, N] (+)= a[64, 32 bytes] @ b[N, 32 bytes]^T.
#pragma once

#include "ptx.cuh"

namespace fusedops::hopper {

enum class Input { kFloat16, kBFloat16, kTF32, kE4M3 };

// A shared-memory operand in slabs of swizzled 128-byte rows. A slab is 64 rows of K when the other axis is dense.
__device__ __forceinline__ uint64_t smem_descriptor(uint32_t address) {
  constexpr uint64_t kSwizzle128 = 1, kEightRows = 1024 / 16, kSlab = 8192 / 16;
  return kSwizzle128 << 62 | kEightRows << 32 | kSlab << 16 | (address & 0x3ffff) / 16;
}

// What to add to a description to go 32 bytes deeper.
template <bool kColDense>
constexpr uint64_t kDescriptorStep = kColDense ? 2048 / 16 : 32 / 16;

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving uses of the accumulators across a wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&acc)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}

// The assembler likes to gather products after all the arithmetic that could have run beside them. It moves nothing
// across this loop, which never repeats since `not_all_ones` is not, though the assembler cannot tell.
__device__ __forceinline__ void end_basic_block(uint32_t not_all_ones) {
  asm volatile(
      "{\n.reg .pred done;\nagain:\nsetp.ne.u32 done, %0, -1;\n@done bra.uni end;\n"
      "nanosleep.u32 1;\nbra.uni again;\nend:\n}" ::"r"(not_all_ones)
      : "memory");
}

template <int kCols>
struct Wgmma;

// clang-format off
#define FUSEDOPS_LIST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FUSEDOPS_LIST_16 FUSEDOPS_LIST_8 \
  ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FUSEDOPS_LIST_32 FUSEDOPS_LIST_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FUSEDOPS_LIST_64 FUSEDOPS_LIST_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FUSEDOPS_LIST_96 FUSEDOPS_LIST_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FUSEDOPS_LIST_128 FUSEDOPS_LIST_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define FUSEDOPS_ACC_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FUSEDOPS_ACC_16(i) FUSEDOPS_ACC_8(i), FUSEDOPS_ACC_8(i + 8)
#define FUSEDOPS_ACC_32(i) FUSEDOPS_ACC_16(i), FUSEDOPS_ACC_16(i + 16)
#define FUSEDOPS_ACC_64(i) FUSEDOPS_ACC_32(i), FUSEDOPS_ACC_32(i + 32)
#define FUSEDOPS_ACC_96(i) FUSEDOPS_ACC_64(i), FUSEDOPS_ACC_32(i + 64)
#define FUSEDOPS_ACC_128(i) FUSEDOPS_ACC_64(i), FUSEDOPS_ACC_64(i + 64)

#define FUSEDOPS_WGMMA_ASM(N, COUNT, KIND, FLAG, OPERANDS, TAIL, ...)                                   \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #FLAG ", 0;\n"                                 \
               "wgmma.mma_async.sync.aligned.m64n" #N KIND " {" FUSEDOPS_LIST_##COUNT "}, " OPERANDS   \
               ", add, 1, 1" TAIL ";\n}" : FUSEDOPS_ACC_##COUNT(0) : "r"(int{add}), __VA_ARGS__)

#define FUSEDOPS_WGMMA_ANY(N, COUNT, OPERANDS, TRANSPOSES, ...)                                         \
  if constexpr (kInput == Input::kFloat16)                                                              \
    FUSEDOPS_WGMMA_ASM(N, COUNT, "k16.f32.f16.f16", COUNT, OPERANDS, TRANSPOSES, __VA_ARGS__);          \
  if constexpr (kInput == Input::kBFloat16)                                                             \
    FUSEDOPS_WGMMA_ASM(N, COUNT, "k16.f32.bf16.bf16", COUNT, OPERANDS, TRANSPOSES, __VA_ARGS__);        \
  if constexpr (kInput == Input::kTF32)                                                                 \
    FUSEDOPS_WGMMA_ASM(N, COUNT, "k8.f32.tf32.tf32", COUNT, OPERANDS, "", __VA_ARGS__);                 \
  if constexpr (kInput == Input::kE4M3)                                                                 \
    FUSEDOPS_WGMMA_ASM(N, COUNT, "k32.f32.e4m3.e4m3", COUNT, OPERANDS, "", __VA_ARGS__)

// COUNT is the number of accumulators in a thread, and P1 to P6 number the operands that follow them and the flag.
#define FUSEDOPS_WGMMA(N, COUNT, P1, P2, P3, P4, P5, P6)                                                \
  template <>                                                                                           \
  struct Wgmma<N> {                                                                                     \
    template <Input kInput, bool kColDenseA = false, bool kColDenseB = false>                           \
    static __device__ __forceinline__ void from_shared(float (&d)[COUNT], uint64_t a, uint64_t b, bool add) { \
      FUSEDOPS_WGMMA_ANY(N, COUNT, "%" #P1 ", %" #P2, ", %" #P3 ", %" #P4,                              \
                         "l"(a), "l"(b), "n"(int{kColDenseA}), "n"(int{kColDenseB}));                   \
    }                                                                                                   \
    template <Input kInput, bool kColDenseB = false>                                                    \
    static __device__ __forceinline__ void from_registers(float (&d)[COUNT], const uint32_t (&a)[4], uint64_t b, \
                                                          bool add) {                                   \
      FUSEDOPS_WGMMA_ANY(N, COUNT, "{%" #P1 ", %" #P2 ", %" #P3 ", %" #P4 "}, %" #P5, ", %" #P6,        \
                         "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kColDenseB}));     \
    }                                                                                                   \
  }

FUSEDOPS_WGMMA(16, 8, 9, 10, 11, 12, 13, 14);
FUSEDOPS_WGMMA(32, 16, 17, 18, 19, 20, 21, 22);
FUSEDOPS_WGMMA(64, 32, 33, 34, 35, 36, 37, 38);
FUSEDOPS_WGMMA(128, 64, 65, 66, 67, 68, 69, 70);
FUSEDOPS_WGMMA(192, 96, 97, 98, 99, 100, 101, 102);
FUSEDOPS_WGMMA(256, 128, 129, 130, 131, 132, 133, 134);
// clang-format on

}  // namespace fusedops::hopper
