// Whether a product goes to our GEMM or to the library plan. Host only.
#pragma once

#include "../common/library_plan.h"
#include "planner.h"

namespace fusedops::rocm {

struct Card {
  int capability;  // as HIP reports it: 94 for gfx942, 110 for gfx1100
  int compute_units;
};

// AMD's peak figures for the largest card of each family. Its smaller cards have much the same balance.
struct Rates {
  int capability;
  double half_tflops, float32_tflops, tf32_tflops, terabytes_per_second;
};

constexpr Rates kRates[] = {
    {90, 181, 45, 45, 1.6},     // one die of an MI250
    {94, 1307, 163, 653, 5.3},  // MI300X
    {95, 2500, 157, 157, 8.0},  // MI355X
    {110, 123, 61, 61, 0.96},   // RX 7900 XTX
    {120, 195, 49, 49, 0.64},   // RX 9070 XT
};

// Published on MI300X and MI355X: PyTorch's large products reach up to 60% of the peak, and kernels designed like ours
// 68% to 83% of PyTorch's rate. Ours has not been timed, so it gets the low end.
constexpr double kLibraryShareOfPeak = 0.6, kOurShareOfLibrary = 0.68;
constexpr double kLibraryCallMicroseconds = 15;  // our way into it leads through Python

inline const Rates& rates_of(const Card& card) {
  const Rates* found = kRates;
  for (const Rates& rates : kRates) found = rates.capability <= card.capability ? &rates : found;
  return *found;
}

// `plan` is our GEMM's.
inline bool library_is_faster(const MatmulProblem& problem, bool gated, const Plan& plan, const Card& card) {
  const bool is_half = problem.a.dtype != DType::kFloat32;
  // There the library reads subnormal halves as zero, and our kernel does not.
  if (problem.k == 0 || (is_half && card.capability == 90)) return false;
  const Rates& rates = rates_of(card);
  const double per_tflop = 1e6 * kLibraryShareOfPeak, bytes_per_microsecond = 1e6 * rates.terabytes_per_second;
  const double our_rate = kOurShareOfLibrary * per_tflop * (is_half ? rates.half_tflops : rates.float32_tflops);
  const double library_rate = per_tflop * (is_half              ? rates.half_tflops
                                           : problem.allow_tf32 ? rates.tf32_tflops
                                                                : rates.float32_tflops);

  const double products = 1 + gated, results = 1.0 * problem.batch * problem.m * problem.n;
  const double read = 1.0 * problem.batch * problem.k * (problem.m + products * problem.n) * size_of(problem.a.dtype);
  const double written = results * size_of(problem.epilogue.out.dtype);

  // We pay for whole tiles, and for whole rounds of blocks.
  const TileShape& shape = kTileShapes[plan.tile_shape];
  const int64_t tiles = problem.batch * plan.down * plan.across;
  const double blocks = 1.0 * ceil_div(tiles * plan.splits, card.compute_units) * card.compute_units;
  const double our_flops = 2 * blocks * shape.rows * shape.cols * plan.split_depth;
  const double ours = std::max(our_flops / our_rate, (read + written) / bytes_per_microsecond);

  const bool needs_pass = gated || !is_bare(problem.epilogue);
  const double sums = needs_pass ? products * results * sizeof(float) : written;
  const double product =
      std::max(2 * products * results * problem.k / library_rate, (read + sums) / bytes_per_microsecond);
  const double pass = needs_pass ? (sums + written) / bytes_per_microsecond : 0;
  return std::max(product + pass, products * kLibraryCallMicroseconds) < ours;
}

}  // namespace fusedops::rocm
