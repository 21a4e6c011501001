// Stream-K: thread blocks that share a tile's K hand their float32 accumulators to the one that has its last part.
//
// A block waits only for blocks before it in the grid, and those store their partial sums before they wait, so a grid
// that is not all resident cannot deadlock. The parts are added in a fixed order.
#pragma once

#include <atomic>
#include <random>

#include "../launch.h"
#include "pipeline.cuh"

namespace fusedops::hopper {

struct Fixup {
  float4* acc;      // a tile for each thread block
  uint64_t* flags;  // one for each of its warps
  // A flag is set when it holds this, which is new for each call, so scratch memory needs no clearing first.
  // The reader clears it, for a graph's next replay.
  uint64_t token;
};

template <typename S>
Status prepare_fixup(const Launch& launch, int blocks, Fixup& fixup) {
  static std::atomic<uint64_t> tokens = uint64_t{std::random_device()()} << 32 | std::random_device()();
  const int64_t acc_bytes = int64_t{blocks} * S::kRows * S::kCols * 4;
  void* memory;
  FUSEDOPS_TRY(launch.scratch(acc_bytes + blocks * 4 * S::kConsumers * 8, memory));
  fixup = {static_cast<float4*>(memory), static_cast<uint64_t*>(memory) + acc_bytes / 8, ++tokens * 0x9e3779b97f4a7c15};
  return nullptr;
}

// Each warp deals with the same warp of the other block.
template <typename S>
class FixupSlot {
  static constexpr int kVectors = S::kBlocks * S::kCols / 8, kPerBlock = S::kCols / 8;

 public:
  __device__ FixupSlot(const Fixup& fixup, int block, int warp)
      : acc_(fixup.acc + (block * 4 * S::kConsumers + warp) * kVectors * 32 + threadIdx.x % 32),
        flag_(fixup.flags + block * 4 * S::kConsumers + warp),
        token_(fixup.token) {}

  __device__ __forceinline__ void store_partial(const typename S::Accumulators& acc) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float* v = &acc[i / kPerBlock][i % kPerBlock * 4];
      __stcg(acc_ + i * 32, float4{v[0], v[1], v[2], v[3]});
    }
    __syncwarp();
    if (elect_one()) asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag_), "l"(token_) : "memory");
  }

  __device__ __forceinline__ void add_partial(typename S::Accumulators& acc) const {
    uint64_t flag;
    do {
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(flag) : "l"(flag_) : "memory");
    } while (__any_sync(kWholeWarp, flag != token_));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 part = __ldcg(acc_ + i * 32);
      float* v = &acc[i / kPerBlock][i % kPerBlock * 4];
      v[0] += part.x, v[1] += part.y, v[2] += part.z, v[3] += part.w;
    }
    if (elect_one()) *flag_ = 0;
  }

 private:
  float4* const acc_;
  uint64_t* const flag_;
  const uint64_t token_;
};

}  // namespace fusedops::hopper
