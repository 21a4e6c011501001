#include "ffma.cuh"
#include "kernel.cuh"

namespace fusedops {

Status launch_portable_float(const Launch& launch, const Job& job, const Plan& plan) {
  return portable::launch_gemm<portable::FfmaMainloop, float, Family::kPortableFloat>(launch, job, plan);
}

}  // namespace fusedops
