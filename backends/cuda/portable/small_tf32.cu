#include "mma.cuh"
#include "small.cuh"

namespace fusedops {

Status launch_small_tf32(const Launch& launch, const Job& job, const Plan& plan) {
  return portable::launch_small<portable::MmaTile, float, Family::kSmallTf32>(launch, job, plan);
}

}  // namespace fusedops
