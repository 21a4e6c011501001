#include "fp8.cuh"

#include "launchers.h"

namespace fusedops {

Status launch_hopper_fp8(const Launch& launch, const Job& job, const Plan& plan, const PackedWeight& weight,
                         const hopper::Fp8Rows& tokens) {
  return with_kernel<Family::kHopperFp8>(plan.kernel, [&](auto index) {
    return hopper::Fp8<hopper::TileShape<decltype(index)::value>>::launch(launch, job, plan, weight, tokens);
  });
}

}  // namespace fusedops
