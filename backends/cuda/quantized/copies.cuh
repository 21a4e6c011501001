// Copies whose size only the loader knows: a stage's barrier is told of each one as it is issued.
#pragma once

#include "../hopper/pipeline.cuh"

namespace fusedops::hopper {

// Must come before the stage's copies of fixed size, which keep the barrier from completing meanwhile.
__device__ __forceinline__ void copy_extra(const StageFill& fill, uint32_t target, const void* source, uint32_t bytes) {
  if (fill.prefetch_only) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
  } else {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(fill.barrier), "r"(bytes) : "memory");
    load_bytes(target, source, bytes, fill.barrier, false);
  }
}

// depth >> group_shift(size) is the group that a depth lies in.
inline int group_shift(int group_size) { return group_size ? __builtin_ctz(group_size) : 31; }

}  // namespace fusedops::hopper
