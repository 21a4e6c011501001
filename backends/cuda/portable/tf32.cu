#include "kernel.cuh"
#include "mma.cuh"

namespace fusedops {

Status launch_portable_tf32(const Launch& launch, const Job& job, const Plan& plan) {
  return portable::launch_gemm<portable::MmaMainloop, float, Family::kPortableTf32>(launch, job, plan);
}

}  // namespace fusedops
