// How the thin kernel shares out a dot product. Planning and launching both read it here.
#pragma once

namespace fusedops::thin {

constexpr int kThreadBits = 8, kThreads = 1 << kThreadBits, kWarpBits = 5;
constexpr int kLoads = 4;      // of each operand that a thread has in flight
constexpr int kMaxRounds = 8;  // of those, to which a team is cut down

// A team has enough threads that each makes one round of loads; more than a warp only where the card would else be
// idle. Starting and finishing cost a thread more than a round does, so where there are waves of them it makes several.
inline int team_bits(double loads, double outputs, double resident_blocks) {
  const auto waves = [&](int bits) { return outputs * (1 << bits) / (resident_blocks * kThreads); };
  int bits = 0;
  while (kLoads << bits < loads && bits < kThreadBits && (bits < kWarpBits || waves(bits) < 1)) ++bits;
  while (bits > 0 && waves(bits) > 2 && kMaxRounds * kLoads << (bits - 1) >= loads) --bits;
  return bits;
}

}  // namespace fusedops::thin
