// What each kind of card really reaches. The cost model's constants are an H100's, and these rates scale them.
#pragma once

#include "../kernel_table.h"

namespace fusedops {

struct CardRates {
  Card card;
  double memory;               // TB/s of a large copy
  double half, tf32, float32;  // TFLOP/s of cuBLAS on large products
  double mma_sync;             // TFLOP/s that mma.sync allows on half inputs
  int cache_mb, shared_kb;     // L2; the shared memory of a multiprocessor
};

// Only the H100's row is measured here. The others are published figures, and shares of the data sheets' peaks.
// clang-format off
inline constexpr CardRates kCards[] = {
    // capability, SMs, memory, half, tf32, float32, mma.sync, L2, shared
    {{ 90, 132}, 3.00,  780, 385, 50,  620, 50, 228},  // H100, H800, H200
    {{ 90,  78}, 3.60,  140,  70, 31,   95, 60, 228},  // H20
    {{ 80, 108}, 1.70,  245, 120, 19,  290, 40, 164},  // A100, A800
    {{ 86,  82}, 0.85,   72,  36, 24,   75,  6, 100},  // RTX 3090
    {{ 89, 128}, 0.92,  168,  85, 55,  172, 72, 100},  // RTX 4090
    {{ 89, 142}, 0.75,  240, 115, 48,  250, 96, 100},  // L40S, RTX 6000 Ada
    {{100, 148}, 6.80, 1360, 700, 62,  520, 126, 228},  // B200
    {{120, 170}, 1.60,  215, 108, 68,  220, 96, 100},  // RTX 5090
};
// clang-format on
inline constexpr const CardRates& kH100 = kCards[0];

// New cards keep their best instructions from mma.sync, so one that is not listed is taken to favour the library.
inline constexpr CardRates kUnknownCard = {{0, 148}, 6.8, 2500, 1250, 400, 300, 50, 100};

// A card of a listed capability but another size gets that capability's first row, in proportion.
constexpr CardRates rates_of(const Card& card) {
  const CardRates* like = &kUnknownCard;
  for (const CardRates& row : kCards) {
    if (row.card.capability != card.capability) continue;
    if (like == &kUnknownCard || row.card.multiprocessors == card.multiprocessors) like = &row;
  }
  CardRates rates = *like;
  for (double* rate : {&rates.memory, &rates.half, &rates.tf32, &rates.float32, &rates.mma_sync}) {
    *rate *= double(card.multiprocessors) / like->card.multiprocessors;
  }
  rates.card = card;
  return rates;
}

constexpr bool is_built([[maybe_unused]] Architecture architecture) {
#ifdef FUSEDOPS_HOPPER
  return true;
#else
  return architecture != Architecture::kSm90a;
#endif
}

constexpr bool runs_on(Architecture architecture, const Card& card) {
  return is_built(architecture) && (architecture == Architecture::kSm80 || card.capability == int(architecture));
}

}  // namespace fusedops
