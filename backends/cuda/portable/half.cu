#include "kernel.cuh"

namespace fusedops {

Status launch_portable_half(const Launch& launch, const Job& job, const Plan& plan) {
  if (job.a.dtype == DType::kFloat16) return portable::launch_gemm<__half, Family::kPortableHalf>(launch, job, plan);
  return portable::launch_gemm<__nv_bfloat16, Family::kPortableHalf>(launch, job, plan);
}

}  // namespace fusedops
