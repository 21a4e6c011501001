#include "direct.cuh"

namespace fusedops {

Status launch_hopper(const Launch& launch, const Job& job, const Plan& plan) {
  return with_kernel<Family::kHopper>(plan.kernel, [&](auto index) -> Status {
    constexpr int kIndex = decltype(index)::value;
    using Mainloop = hopper::Direct<hopper::TileShape<kIndex, kKernels[kIndex].cols <= 128 ? 216 : 232>>;
    hopper::Params<Mainloop> params;
    FUSEDOPS_TRY(Mainloop::encode(params.operands, job, plan, /*may_be_stale=*/true));
    return hopper::launch_gemm(launch, job, plan, params.operands.a.block_k, params);
  });
}

}  // namespace fusedops
