// Joins the parts of K that the thread blocks of a cluster have summed, through their shared memory.
//
// A warp's rows are cut into pieces, and the pieces of all warps are dealt out among the blocks. The warp that gets one
// adds its parts up in a fixed order, into the front of its accumulators, so that any epilogue can finish it as a
// narrow tile.
#pragma once

#include "pipeline.cuh"

namespace fusedops::hopper {

template <typename Mainloop, typename S = typename Mainloop::Shape>
class ClusterJoin {
  static constexpr int kRunCols = std::min(S::kCols, 64), kRuns = S::kCols / kRunCols;  // a piece is whole runs
  static constexpr int kVectors = kRunCols / 8;                                         // of a lane in a run
  static constexpr int kAtOnce = (S::kConsumers > 2 ? 8 : 16) / kVectors;               // as registers allow
  static_assert(S::kRows * S::kCols * 4 <= sizeof(Shared<Mainloop>::stages));

 public:
  // A gated tile's halves belong together.
  static int pieces_for(const Job& job, int split) {
    int pieces = job.b.up ? 1 : std::min(kRuns, split);
    while (kRuns % pieces) --pieces;
    return pieces;
  }

  __device__ ClusterJoin(const Consumer<Mainloop>& consumer, const Divisor& split, int pieces, int rank)
      : own_(reinterpret_cast<float4*>(consumer.shared.stages) + consumer.warp * kRuns * kVectors * 32 + consumer.lane),
        split_(split.value),
        rank_(rank),
        runs_(pieces == 1       ? kRuns
              : pieces == kRuns ? 1
                                : kRuns / 2) {
    uint32_t piece = rank + consumer.warp * pieces * (split_ - 1);
    split.take(piece);
    first_run_ = piece * runs_;
  }

  // This warp's piece. If it has none, that lies outside the tile.
  __device__ int first_col() const { return first_run_ * kRunCols; }
  __device__ int cols() const { return runs_ * kRunCols; }

  // Every consumer warp calls this, and every other warp attend(). Each must call cluster_wait() before it exits.
  __device__ __forceinline__ void run(float (&acc)[S::kCols / 2], bool has_piece) const {
    share(acc);
    if (has_piece) gather(acc);
    cluster_arrive_relaxed();
  }
  static __device__ void attend() { cluster_sync_relaxed(), cluster_arrive_relaxed(); }

 private:
  // The stages are idle once every warp is here.
  __device__ __forceinline__ void share(const float (&acc)[S::kCols / 2]) const {
    named_barrier_sync(1, S::kConsumers * 128);
#pragma unroll
    for (int i = 0; i < S::kCols / 2; i += 4) own_[i * 8] = {acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
    cluster_sync();
  }

  __device__ __forceinline__ void gather(float (&acc)[S::kCols / 2]) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float* total = acc + run * kVectors * 4;
#pragma unroll
      for (int i = 0; i < kVectors * 4; ++i) total[i] = 0.0f;
      const uint32_t address = shared_address(own_ + (first_run_ + run) * kVectors * 32);
#pragma unroll 1
      for (int first = 0; first < (run < runs_ ? split_ : 0); first += kAtOnce) {
        float4 parts[kAtOnce][kVectors] = {};
#pragma unroll
        for (int part = 0; part < kAtOnce; ++part) {
          if (first + part >= split_) break;
          const int rank = rank_ + first + part;  // each block starts with itself, so none is asked by all at once
          const uint32_t remote = mapa(address, rank < split_ ? rank : rank - split_);
#pragma unroll
          for (int i = 0; i < kVectors; ++i) parts[part][i] = ld_shared_cluster(remote + i * 512);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce * kVectors * 4; ++i) total[i % (kVectors * 4)] += (&parts[0][0].x)[i];
      }
    }
  }

  float4* const own_;
  const int split_, rank_, runs_;
  int first_run_;
};

}  // namespace fusedops::hopper
