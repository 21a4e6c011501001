// A ring of shared-memory stages, which every thread helps to fill by cp.async.
#pragma once

#include "tile_loader.cuh"

namespace fusedops::portable {

// A stage holds a block of A and then one of B.
template <typename S>
class Pipeline {
 public:
  static constexpr int kStageBytes = S::kABytes + S::kBBytes, kBytes = S::kStages * kStageBytes;

  __device__ __forceinline__ Pipeline(const Job& job, const Tile& tile, KRange k, uint8_t* shared)
      : shared_(shared),
        a_(job.a, tile.batch, tile.row, tile.row_end, k.first),
        b_(job.b, tile.b_batch, tile.col, job.b.extent, k.first),
        unfilled_(tile.blocks),
        last_valid_k_(k.in_last_block) {}

  template <int kStages>
  __device__ __forceinline__ void start() {
    // As in fill(), large tiles copy zeros, so that each later fill takes the stage that was read last.
    const int filled = S::kReadsUnaligned ? min(unfilled_, kStages) : kStages;
#pragma unroll 1
    for (int stage = 0; stage < filled; ++stage) load(), cp_async_commit();
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      if (stage >= filled) cp_async_commit();
    }
  }

  // Starts on the next block of K, if there is one. Every thread must have finished with the stage that it takes.
  __device__ __forceinline__ void fill() {
    // Large tiles copy zeros rather than branch, which lets the copies go between the products.
    if (!S::kReadsUnaligned || unfilled_ > 0) load();
    cp_async_commit();
  }

  // Moves on to the next stage, once all but the kPending latest fills have arrived and every thread is here.
  template <int kPending>
  __device__ __forceinline__ void advance() {
    cp_async_wait<kPending>();
    __syncthreads();
    read_ = after(read_);
  }

  __device__ const uint8_t* stage() const { return shared_ + read_; }

  // Frees the shared memory for other uses.
  __device__ __forceinline__ void drain() { advance<0>(); }

 private:
  __device__ __forceinline__ void load() {
    const int valid_k = unfilled_ > 1 ? S::kBlockK : unfilled_ == 1 ? last_valid_k_ : 0;
    a_.load(shared_ + written_, valid_k);
    b_.load(shared_ + written_ + S::kABytes, valid_k);
    --unfilled_, written_ = after(written_);
  }

  static __device__ uint32_t after(uint32_t stage) { return stage == kBytes - kStageBytes ? 0 : stage + kStageBytes; }

  uint8_t* const shared_;
  TileLoader<S, S::kRows, false> a_;
  TileLoader<S, S::kCols, true> b_;
  int unfilled_;
  const int last_valid_k_;
  uint32_t written_ = 0, read_ = kBytes - kStageBytes;
};

}  // namespace fusedops::portable
