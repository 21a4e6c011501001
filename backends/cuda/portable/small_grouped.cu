#include "ffma.cuh"
#include "mma.cuh"
#include "small_grouped.cuh"

namespace fusedops {

Status launch_small_grouped(const Launch& launch, const Job& job, const Plan& plan) {
  using namespace portable;
  if (job.a.dtype == DType::kFloat16) return launch_grouped<MmaTile, __half, Family::kSmallHalf>(launch, job, plan);
  if (job.a.dtype == DType::kBFloat16)
    return launch_grouped<MmaTile, __nv_bfloat16, Family::kSmallHalf>(launch, job, plan);
  if (kKernels[plan.kernel].family == Family::kSmallTf32)
    return launch_grouped<MmaTile, float, Family::kSmallTf32>(launch, job, plan);
  return launch_grouped<FfmaTile, float, Family::kSmallFloat>(launch, job, plan);
}

}  // namespace fusedops
