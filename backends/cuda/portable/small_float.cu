#include "ffma.cuh"
#include "small.cuh"

namespace fusedops {

Status launch_small_float(const Launch& launch, const Job& job, const Plan& plan) {
  return portable::launch_small<portable::FfmaTile, float, Family::kSmallFloat>(launch, job, plan);
}

}  // namespace fusedops
