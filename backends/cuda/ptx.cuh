// PTX that every supported card has, or that has a plain meaning where it does not.
#pragma once

#include "../common/early_start.cuh"

namespace fusedops {

constexpr uint32_t kWholeWarp = 0xffffffffu;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ __forceinline__ void prefetch_l2(const void* pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
}

// __syncthreads() for warps that come from different places in the code.
__device__ __forceinline__ void barrier_sync() { asm volatile("barrier.sync 0;" ::: "memory"); }

__device__ __forceinline__ void named_barrier_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Meets at a named barrier, and tells whether `vote` holds in any of the threads.
template <int kThreads>
__device__ __forceinline__ bool barrier_any(int name, bool vote) {
  uint32_t result;
  asm volatile(
      "{\n.reg .pred vote, any;\nsetp.ne.u32 vote, %2, 0;\n"
      "bar.red.or.pred any, %1, %3, vote;\nselp.u32 %0, 1, 0, any;\n}"
      : "=r"(result)
      : "r"(name), "r"(uint32_t{vote}), "n"(kThreads)
      : "memory");
  return __any_sync(kWholeWarp, result);  // tells the compiler that branches on it keep the warp together
}

// Copies `valid_bytes` and fills the rest of kBytes with zeros.
template <int kBytes, bool kViaL1 = (kBytes < 16)>
__device__ __forceinline__ void cp_async(void* shared, const void* global, int valid_bytes) {
  const uint32_t target = shared_address(shared);
  if constexpr (!kViaL1) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(global), "r"(valid_bytes));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(target), "l"(global), "r"(valid_bytes),
                 "n"(kBytes));
  }
}

__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void ldmatrix(uint32_t (&r)[4], const void* row, bool transpose) {
#define FUSEDOPS_LDMATRIX(MODE)                                                           \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODE ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                           \
               : "r"(shared_address(row))                                                 \
               : "memory")
  if (transpose) {
    FUSEDOPS_LDMATRIX(".trans");
  } else {
    FUSEDOPS_LDMATRIX("");
  }
#undef FUSEDOPS_LDMATRIX
}

// d += a @ b on a 16x8 tile, 32 bytes deep. T = float stands for TF32.
template <typename T>
__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define FUSEDOPS_MMA(SHAPE, TYPE)                                            \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) FUSEDOPS_MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<T, __nv_bfloat16>) FUSEDOPS_MMA("m16n8k16", "bf16");
  if constexpr (std::is_same_v<T, float>) FUSEDOPS_MMA("m16n8k8", "tf32");
#undef FUSEDOPS_MMA
}

__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// Two values rounded to a 16-bit type, the first in the low half.
template <typename T>
__device__ __forceinline__ uint32_t pack(float first, float second) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
  }
  return bits;
}

// Predicated accesses, for which the compiler would branch. A load that does not happen gives zero.
template <typename T>
__device__ __forceinline__ T load_if(bool wanted, const T* source) {
  std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t> bits = 0;
  if constexpr (sizeof(T) == 2) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p ld.global.b16 %0, [%1];\n}"
                 : "+h"(bits)
                 : "l"(source), "r"(int{wanted}));
  } else {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p ld.global.b32 %0, [%1];\n}"
                 : "+r"(bits)
                 : "l"(source), "r"(int{wanted}));
  }
  return reinterpret_cast<const T&>(bits);
}

template <typename Bits>
__device__ __forceinline__ void store_bits_if(bool wanted, void* target, Bits bits) {
#define FUSEDOPS_STORE_IF(STORE, ...)                                                                                \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p st.global" STORE ";\n}" ::"l"(target), "r"(int{wanted}), \
               __VA_ARGS__)
  if constexpr (sizeof(Bits) == 2) FUSEDOPS_STORE_IF(".b16 [%0], %2", "h"(bits));
  if constexpr (sizeof(Bits) == 4) FUSEDOPS_STORE_IF(".b32 [%0], %2", "r"(bits));
  if constexpr (sizeof(Bits) == 8) FUSEDOPS_STORE_IF(".v2.b32 [%0], {%2, %3}", "r"(bits.x), "r"(bits.y));
  if constexpr (sizeof(Bits) == 16) {
    FUSEDOPS_STORE_IF(".v4.b32 [%0], {%2, %3, %4, %5}", "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w));
  }
#undef FUSEDOPS_STORE_IF
}

template <typename T>
__device__ __forceinline__ void store_if(bool wanted, T* target, float value) {
  if constexpr (sizeof(T) == 2) {
    store_bits_if(wanted, target, uint16_t(pack<T>(value, 0.0f)));
  } else {
    store_bits_if(wanted, target, __float_as_uint(value));
  }
}

__device__ __forceinline__ float2 unpack_float16(uint32_t bits) {
  return __half22float2(reinterpret_cast<const __half2&>(bits));
}

}  // namespace fusedops
