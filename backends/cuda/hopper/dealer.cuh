// Some multiprocessors get their stores out more slowly than others, so where K is short, equal shares of the tiles end
// far apart. A spare warp of each thread block then draws its tiles from a counter, one for each column of tiles.
//
// A counter counts up from a token that is new for each call, so scratch memory needs no clearing first. The column's
// first block sets it, and the last draw clears it, for a graph's next replay.
#pragma once

#include "../launch.h"
#include "pipeline.cuh"

namespace fusedops::hopper {

struct Deck {
  unsigned long long* counters;  // null if each block takes a fixed share
  uint64_t token;
  uint32_t draws;  // from each counter: the tiles, and each block's two blanks
};

// These come before the counters can answer.
constexpr int kFixedRounds = 4;

inline Status prepare_deck(const Launch& launch, const Schedule& schedule, uint32_t blocks, Deck& deck) {
  const uint32_t columns = schedule.col_tiles.value;
  void* memory;
  FUSEDOPS_TRY(launch.scratch(columns * sizeof *deck.counters, memory));
  deck = {static_cast<unsigned long long*>(memory), fresh_token(),
          (schedule.units - (kFixedRounds - 2) * blocks) / columns};
  return nullptr;
}

// One thread runs this. It deals every tile but the first.
template <typename Mainloop>
__device__ __forceinline__ void deal_tiles(const Deck& deck, const Schedule& schedule, Shared<Mainloop>& shared) {
  uint32_t column = blockIdx.x;
  const bool sets_counter = schedule.col_tiles.take(column) == 0;
  unsigned long long* counter = deck.counters + column;
  await_previous_kernel();
  if (sets_counter) atomicExch(counter, deck.token);
  uint32_t count = 0;
  const auto deal = [&](uint32_t unit) {
    const uint32_t slot = count % kDealtAhead;
    await(shared_address(&shared.deal_empty[slot]), count++ / kDealtAhead % 2 ^ 1);
    shared.deals[slot] = unit;
    arrive(shared_address(&shared.deal_full[slot]));
  };
  for (int round = 1; round < kFixedRounds; ++round) deal(round * gridDim.x + blockIdx.x);
  while (*static_cast<volatile unsigned long long*>(counter) - deck.token >= deck.draws) continue;
  const auto unit_of = [&](uint64_t card) {
    const uint32_t draw = card - deck.token;
    if (draw == deck.draws - 1) atomicExch(counter, 0);
    return kFixedRounds * gridDim.x + draw * schedule.col_tiles.value + column;
  };
  // Two draws are under way at a time, since each queues behind this multiprocessor's stores.
  uint64_t cards[2] = {atomicAdd(counter, 1), atomicAdd(counter, 1)};
  while (true) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t unit = unit_of(cards[i]);
      deal(unit);
      if (unit >= schedule.units) return void(unit_of(cards[1 - i]));
      cards[i] = atomicAdd(counter, 1);
    }
  }
}

// The scheduler of every role that reads the deals.
template <typename Mainloop, typename S = typename Mainloop::Shape>
class DealtScheduler : public Scheduler {
 public:
  static constexpr int kReaders = 32 * (4 * S::kTeams + 1) + 1;  // the teams, the warp for terms, and the loader

  __device__ DealtScheduler(const Job& job, const Schedule& schedule, const Deck& deck, Shared<Mainloop>& shared)
      : Scheduler(job, schedule), deck_(deck), shared_(shared) {}

  __device__ bool next(Tile& tile) {
    if (S::kHasDealer && deck_.counters && count_++ > 0) {
      const uint32_t deal = count_ - 2, slot = deal % kDealtAhead;
      await(shared_address(&shared_.deal_full[slot]), deal / kDealtAhead % 2);
      go_to(shared_.deals[slot]);
      arrive(shared_address(&shared_.deal_empty[slot]));
    }
    return Scheduler::next(tile);
  }

 private:
  const Deck& deck_;
  Shared<Mainloop>& shared_;
  uint32_t count_ = 0;
};

}  // namespace fusedops::hopper
