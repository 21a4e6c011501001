#include "mma.cuh"
#include "small.cuh"

namespace fusedops {

Status launch_small_half(const Launch& launch, const Job& job, const Plan& plan) {
  using namespace portable;
  if (job.a.dtype == DType::kFloat16) return launch_small<MmaTile, __half, Family::kSmallHalf>(launch, job, plan);
  return launch_small<MmaTile, __nv_bfloat16, Family::kSmallHalf>(launch, job, plan);
}

}  // namespace fusedops
