// Copies whose size only the loader knows: a stage's barrier is told of each one as it is issued.
#pragma once

#include "../hopper/pipeline.cuh"

namespace fusedops::hopper {

// Must come while some of kBytesPerFill is yet to be issued, which keeps the barrier from completing meanwhile.
__device__ __forceinline__ void expect_extra(const StageFill& fill, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(fill.barrier), "r"(bytes) : "memory");
}

__device__ __forceinline__ void copy_bytes(const StageFill& fill, uint32_t target, const void* source, uint32_t bytes) {
  if (fill.prefetch_only) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
  } else {
    load_bytes(target, source, bytes, fill.barrier, false);
  }
}

__device__ __forceinline__ void copy_extra(const StageFill& fill, uint32_t target, const void* source, uint32_t bytes) {
  if (!fill.prefetch_only) expect_extra(fill, bytes);
  copy_bytes(fill, target, source, bytes);
}

}  // namespace fusedops::hopper
