#include "integer.cuh"

#include "launchers.h"

namespace fusedops {

Status launch_hopper_integer(const Launch& launch, const Job& job, const Plan& plan, const PackedWeight& weight) {
  return with_kernel<Family::kHopperInteger>(plan.kernel, [&](auto index) {
    constexpr int kIndex = decltype(index)::value;
    return hopper::Integer<hopper::TileShape<kIndex>, kKernels[kIndex].k_bytes / 2>::launch(launch, job, plan, weight);
  });
}

}  // namespace fusedops
