// The shape of a Hopper kernel, its shared memory, and the ring of stages between its loader and its teams.
#pragma once

#include "../../common/epilogue.cuh"
#include "../scheduler.cuh"
#include "copies.cuh"
#include "wgmma.cuh"

namespace fusedops::hopper {

// A team is a warpgroup that multiplies. It owns kBlocks blocks of 64 rows, each warp 16 rows of every block.
template <int kIndex>
struct TileShape {
  static constexpr KernelSpec kSpec = kKernels[kIndex];
  static constexpr Family kFamily = kSpec.family;
  static constexpr int kRows = kSpec.rows, kCols = kSpec.cols, kStages = kSpec.stages;
  static constexpr int kTeams = kSpec.teams, kBuffers = kSpec.buffers;
  static constexpr bool kPingPong = kSpec.pingpong, kHasCopiers = has_copiers(kSpec);
  static constexpr int kTeamsPerTile = kPingPong ? 1 : kTeams;
  static constexpr int kBlocks = kRows / 64 / kTeamsPerTile;
  static constexpr int kTilesInFlight = kPingPong ? 2 : 1, kTerms = std::max(kRows, kCols);
  // Two more warps load operands and terms. They fill a warpgroup where they hand registers to the teams.
  static constexpr int kThreads = kTeams * 128 + (kTeams > 1 ? 128 : 64);
  static constexpr int kResidents = residents(kSpec);
  // Registers of a thread once the loaders have handed theirs over.
  static constexpr int kTeamRegisters = kTeams > 2 ? 160 : kFamily == Family::kHopper && kCols <= 128 ? 216 : 232;
  static constexpr int kLoaderRegisters = (kTeams > 2 ? 512 : 504) - kTeams * kTeamRegisters;
  using Sums = float[kBlocks][kCols / 2];
};

constexpr int kBufferBytes = 16 * 128;

// A corner in the output, and how many rows and columns exist from there on.
struct Window {
  int batch, row, col, rows, cols;

  __device__ Window moved(int down, int across) const {
    return {batch, row + down, col + across, rows - down, cols - across};
  }
};

// What the teams need to know of a tile once it is multiplied. Another warp works it out meanwhile.
struct alignas(16) TileNote {
  Window window;
  int takes_over;
  bool hands_over, padding;
};

// How a launch uses the stages' memory: every stage's left part comes first, then the right parts.
struct Staging {
  Divisor stages;
  // Every tile of a thread block has the same right operand, and its blocks of K fit: it is loaded once, and the room
  // that this saves holds more stages of the left one.
  bool right_stays;
  bool left_by_copiers;  // see copier.cuh
};

template <typename Mainloop, typename S = typename Mainloop::Shape>
struct alignas(1024) Shared {
  static constexpr int kStageBytes = Mainloop::kLeftBytes + Mainloop::kRightBytes;
  static constexpr int stages_beside(int right_blocks) {
    return std::min((S::kStages * kStageBytes - right_blocks * Mainloop::kRightBytes) / Mainloop::kLeftBytes, 12);
  }
  static constexpr int kMostStages = stages_beside(1);

  uint8_t stages[S::kStages * kStageBytes];
  uint8_t buffers[S::kBuffers ? S::kTeams * 4 * S::kBuffers * kBufferBytes : 16];
  typename Mainloop::Scales scales[S::kStages];  // of the right parts
  alignas(16) ColumnTerms terms[S::kTilesInFlight][S::kTerms];
  TileNote notes[S::kTilesInFlight];
  uint64_t full[kMostStages], empty[kMostStages];
  uint64_t terms_full[S::kTilesInFlight], terms_empty[S::kTilesInFlight];
  uint64_t turn[2];  // ping-pong: whose products come next
};

// A place in the ring of stages.
template <typename Mainloop, typename S = typename Mainloop::Shape>
struct Ring {
  static constexpr bool kRightMayStay = Mainloop::kRightBytes > 0;

  Shared<Mainloop>& shared;
  const Staging& staging;
  uint32_t stage = 0, parity = 0;

  __device__ Ring(Shared<Mainloop>& shared, const Staging& staging) : shared(shared), staging(staging) {}

  __device__ uint32_t stages() const { return kRightMayStay ? staging.stages.value : S::kStages; }
  __device__ void advance() {
    if (++stage == stages()) stage = 0, parity ^= 1;
  }
  __device__ void skip(uint32_t count) {
    stage += count;
    parity ^= staging.stages.take(stage) & 1;
  }

  __device__ uint8_t* left() const { return shared.stages + stage * Mainloop::kLeftBytes; }
  // `block` is the current block's number in its tile.
  __device__ uint32_t right_stage(int block) const { return kRightMayStay && staging.right_stays ? block : stage; }
  __device__ uint8_t* right(int block) const {
    return shared.stages + stages() * Mainloop::kLeftBytes + right_stage(block) * Mainloop::kRightBytes;
  }
  __device__ uint32_t full() const { return shared_address(&shared.full[stage]); }
  __device__ void await_room() const { await(shared_address(&shared.empty[stage]), parity ^ 1); }
};

// A team's end of the ring.
template <typename Mainloop, typename S = typename Mainloop::Shape>
struct Consumer : Ring<Mainloop> {
  // One lane releases a stage for its warp. In the split mainloop every lane does, so that racecheck can see that its
  // reads are over.
  static constexpr bool kEveryLaneReleases = S::kFamily == Family::kHopperSplit;

  const int warp, lane;
  const uint32_t empty_barriers;  // under multicast, lanes 0 and 1 each tell one block of the pair
  const bool releases;
  uint32_t turns = 0;

  __device__ Consumer(Shared<Mainloop>& shared, const Staging& staging, int warp, int multicast, int rank)
      : Ring<Mainloop>(shared, staging),
        warp(warp),
        lane(threadIdx.x % 32),
        empty_barriers(in_block(shared_address(shared.empty), multicast > 1 ? lane % 2 : rank)),
        releases(lane < multicast) {}

  __device__ int team() const { return S::kTeams > 1 ? warp / 4 : 0; }
  // In the tile, of the team's first block and of this warp's part of it.
  __device__ int team_row() const { return S::kPingPong ? 0 : team() * S::kBlocks * 64; }
  __device__ int warp_row() const { return team_row() + warp % 4 * 16; }

  // Returns the stage's left part.
  __device__ const uint8_t* await_stage() const {
    await(this->full(), this->parity);
    return this->left();
  }
  __device__ void release(uint32_t stage) const {
    if constexpr (kEveryLaneReleases) {
      arrive(shared_address(&this->shared.empty[stage]));
    } else if (releases) {
      arrive_in_cluster(empty_barriers + 8 * stage);
    }
  }

  // Two teams can take turns at the tensor cores, the first team first.
  __device__ void await_turn() { await(shared_address(&this->shared.turn[team()]), (turns++ ^ team() ^ 1) & 1); }
  __device__ void pass_turn() const { arrive(shared_address(&this->shared.turn[team() ^ 1])); }
};

// Element (row, depth) of a float32 tile that is dense along its rows' axis, in slabs kDepth deep.
template <int kDepth>
__device__ __forceinline__ float load_col_dense(const uint8_t* tile, int row, int depth) {
  return *reinterpret_cast<const float*>(tile + row / 32 * kDepth * 128 + swizzled(depth, row % 32 * 4));
}

// The same of a tile that is dense along K, in slabs kRows high.
template <int kRows>
__device__ __forceinline__ float load_row_dense(const uint8_t* tile, int row, int depth) {
  return load_col_dense<kRows>(tile, depth, row);
}

}  // namespace fusedops::hopper
