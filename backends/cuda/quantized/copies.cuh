// Filling a stage with a number of bytes that only the loader knows.
#pragma once

#include "../hopper/pipeline.cuh"

namespace fusedops::hopper {

// What the kernel tells a stage's barrier to expect. No copy, not even an early one from the other block of a pair, can
// match one byte, so the barrier stays open for expect_extra to add the rest.
constexpr int kPromisedBytes = 1;

__device__ __forceinline__ void expect_extra(const StageFill& fill, uint32_t bytes) {
  if (fill.prefetch_only) return;
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(fill.barrier), "r"(bytes) : "memory");
}

__device__ __forceinline__ void copy_bytes(const StageFill& fill, uint32_t target, const void* source, uint32_t bytes) {
  if (fill.prefetch_only) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
  } else {
    load_bytes(target, source, bytes, fill.barrier);
  }
}

// The TMA unit is slow to fill in rows that do not exist, so a short right operand gets a short box.
template <typename S>
int right_box_rows(const Job& job, const Plan& plan) {
  return plan.multicast > 1 ? S::kCols / 2 : std::min<int64_t>(S::kCols, job.right.extent);
}

}  // namespace fusedops::hopper
