#include "kernel.cuh"
#include "mma.cuh"

namespace fusedops {

Status launch_portable_half(const Launch& launch, const Job& job, const Plan& plan) {
  using namespace portable;
  if (job.a.dtype == DType::kFloat16) return launch_gemm<MmaMainloop, __half, Family::kPortableHalf>(launch, job, plan);
  return launch_gemm<MmaMainloop, __nv_bfloat16, Family::kPortableHalf>(launch, job, plan);
}

}  // namespace fusedops
