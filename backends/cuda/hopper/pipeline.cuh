// The shape of a Hopper kernel, its shared memory, and the ring of stages between its producer and its consumers.
#pragma once

#include "../../common/epilogue.cuh"
#include "../scheduler.cuh"
#include "copies.cuh"
#include "wgmma.cuh"

namespace fusedops::hopper {

// A consumer is a warpgroup that multiplies. It owns kBlocks blocks of 64 rows, each warp 16 rows of every block.
// `kRegisters` is what a thread of each of two consumers needs.
template <int kIndex, int kRegisters = 232>
struct TileShape {
  static constexpr KernelSpec kSpec = kKernels[kIndex];
  static constexpr int kRows = kSpec.rows, kCols = kSpec.cols, kStages = kSpec.stages;
  static constexpr int kConsumers = kSpec.consumers, kBuffers = kSpec.buffers;
  static constexpr bool kPingPong = kSpec.pingpong, kHasCopiers = has_copiers(kSpec);
  static constexpr int kConsumersPerTile = kPingPong ? 1 : kConsumers;
  static constexpr int kBlocks = kRows / 64 / kConsumersPerTile;
  static constexpr int kTilesInFlight = kPingPong ? 2 : 1, kVectorLength = std::max(kRows, kCols);
  // One more warp loads operands, and one bias and alpha. They need a whole warpgroup to hand registers over.
  static constexpr int kThreads = kConsumers * 128 + (kConsumers > 1 ? 128 : 64);
  static constexpr int kBlocksPerSm = blocks_per_sm(kSpec);
  // Registers of a thread after that.
  static constexpr int kConsumerRegisters = kConsumers > 2 ? 160 : kRegisters;
  static constexpr int kProducerRegisters = (kConsumers > 2 ? 512 : 504) - kConsumers * kConsumerRegisters;
  using Accumulators = float[kBlocks][kCols / 2];
};

constexpr int kBufferBytes = 16 * 128;

// A corner in the output, and how many rows and columns exist from there on.
struct Window {
  int batch, row, col, rows, cols;

  __device__ Window moved(int down, int across) const {
    return {batch, row + down, col + across, rows - down, cols - across};
  }
};

// What the consumers need to know of a tile once it is multiplied. Another warp works it out meanwhile.
struct alignas(16) TileNote {
  Window window;
  int fixup_peers;
  bool stores_partial, padding;
};

// How a launch uses the stages' memory: every stage's A part comes first, then the B parts.
struct Staging {
  Divisor stages;
  // Every tile of a thread block has the same B operand, and its blocks of K fit: it is loaded once, and the room
  // that this saves holds more stages of A.
  bool b_stays;
  bool a_by_copiers;  // see copier.cuh
};

template <typename Mainloop, typename S = typename Mainloop::Shape>
struct alignas(1024) Shared {
  static constexpr int kStageBytes = Mainloop::kABytes + Mainloop::kBBytes;
  static constexpr int stages_beside(int b_blocks) {
    return std::min((S::kStages * kStageBytes - b_blocks * Mainloop::kBBytes) / Mainloop::kABytes, 12);
  }
  static constexpr int kMostStages = stages_beside(1);

  uint8_t stages[S::kStages * kStageBytes];
  uint8_t buffers[S::kBuffers ? S::kConsumers * 4 * S::kBuffers * kBufferBytes : 16];
  typename Mainloop::Scales scales[S::kStages];  // of the B parts
  alignas(16) BiasAlpha vectors[S::kTilesInFlight][S::kVectorLength];
  TileNote notes[S::kTilesInFlight];
  uint64_t full[kMostStages], empty[kMostStages];
  uint64_t vectors_full[S::kTilesInFlight], vectors_empty[S::kTilesInFlight];
  uint64_t turn[2];  // whose products come next; or that a tile's verdict is in
  uint64_t started;  // the previous kernel has ended
};

// A place in the ring of stages.
template <typename Mainloop, typename S = typename Mainloop::Shape>
struct Ring {
  static constexpr bool kBMayStay = Mainloop::kBBytes > 0;

  Shared<Mainloop>& shared;
  const Staging& staging;
  uint32_t stage = 0, parity = 0;

  __device__ Ring(Shared<Mainloop>& shared, const Staging& staging) : shared(shared), staging(staging) {}

  __device__ uint32_t stages() const { return kBMayStay ? staging.stages.value : S::kStages; }
  __device__ void advance() {
    if (++stage == stages()) stage = 0, parity ^= 1;
  }
  __device__ void skip(uint32_t count) {
    stage += count;
    parity ^= staging.stages.take(stage) & 1;
  }

  __device__ uint8_t* a() const { return shared.stages + stage * Mainloop::kABytes; }
  // `block` is the current block's number in its tile.
  __device__ uint32_t b_stage(int block) const { return kBMayStay && staging.b_stays ? block : stage; }
  __device__ uint8_t* b(int block) const {
    return shared.stages + stages() * Mainloop::kABytes + b_stage(block) * Mainloop::kBBytes;
  }
  __device__ uint32_t full() const { return shared_address(&shared.full[stage]); }
  __device__ void wait_empty() const { mbarrier_wait(shared_address(&shared.empty[stage]), parity ^ 1); }
};

// What a Mainloop (kernel.cuh) may override.
struct MainloopDefaults {
  // Producer::load_early() runs before the wait for the previous kernel.
  static constexpr bool kLoadsEarly = false;
  // Every lane releases a stage, not one for its warp, so that racecheck can see that its reads are over.
  static constexpr bool kEveryLaneReleases = false;
  // After a tile's blocks, the producer calls repeat_if_asked(), which may fill more stages.
  static constexpr bool kMayRepeat = false;
};

// A consumer's end of the ring.
template <typename Mainloop, typename S = typename Mainloop::Shape>
struct Consumer : Ring<Mainloop> {
  const int warp, lane;
  const uint32_t empty_barriers;  // under multicast, lanes 0 and 1 each tell one block of the pair
  const bool releases;
  uint32_t turns = 0;

  __device__ Consumer(Shared<Mainloop>& shared, const Staging& staging, int warp, int multicast, int rank)
      : Ring<Mainloop>(shared, staging),
        warp(warp),
        lane(threadIdx.x % 32),
        empty_barriers(mapa(shared_address(shared.empty), multicast > 1 ? lane % 2 : rank)),
        releases(lane < multicast) {}

  __device__ int warpgroup() const { return S::kConsumers > 1 ? warp / 4 : 0; }
  // In the tile, of the consumer's first block and of this warp's part of it.
  __device__ int warpgroup_row() const { return S::kPingPong ? 0 : warpgroup() * S::kBlocks * 64; }
  __device__ int warp_row() const { return warpgroup_row() + warp % 4 * 16; }

  // Returns the stage's A part.
  __device__ const uint8_t* wait_full() const {
    mbarrier_wait(this->full(), this->parity);
    return this->a();
  }
  // The whole warp's reads of the stage must be over.
  __device__ void release(uint32_t stage) const {
    if constexpr (Mainloop::kEveryLaneReleases) {
      mbarrier_arrive(shared_address(&this->shared.empty[stage]));
    } else if (releases) {
      mbarrier_arrive_cluster(empty_barriers + 8 * stage);
    }
  }

  // Two consumers can take turns at the tensor cores, the first consumer first.
  __device__ void wait_turn() {
    mbarrier_wait(shared_address(&this->shared.turn[warpgroup()]), (turns++ ^ warpgroup() ^ 1) & 1);
  }
  __device__ void pass_turn() const { mbarrier_arrive(shared_address(&this->shared.turn[warpgroup() ^ 1])); }
};

// Element (row, k) of a float32 tile that is dense along its rows' axis, in slabs kBlockK deep.
template <int kBlockK>
__device__ __forceinline__ float load_col_dense(const uint8_t* tile, int row, int k) {
  return *reinterpret_cast<const float*>(tile + row / 32 * kBlockK * 128 + swizzled(k, row % 32 * 4));
}

// The same of a tile that is dense along K, in slabs kRows high.
template <int kRows>
__device__ __forceinline__ float load_row_dense(const uint8_t* tile, int row, int k) {
  return load_col_dense<kRows>(tile, k, row);
}

}  // namespace fusedops::hopper
