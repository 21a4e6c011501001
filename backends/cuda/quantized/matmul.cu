// The entry for packed weights: describe the product, plan it, and launch it.
#include "../describe.h"
#include "../planner/planner.h"
#include "launchers.h"

using namespace fusedops;

Status fusedops_matmul_quantized(const MatmulProblem* problem, const PackedWeight* weight, const Context* context) {
  Launch launch;
  FUSEDOPS_TRY(prepare_launch(*context, launch));
  Job job = job_of(*problem);
  job.a = operand_of(problem->a, 1, problem->m, problem->k);
  job.b = operand_of({nullptr, 0, problem->k, 1, problem->a.dtype}, 1, problem->n, problem->k);
  const bool is_fp8 = weight->encoding == Encoding::kFp8;
  if (!is_fp8 && job.a.layout != Layout::kRow) {
    const Repack wish{&job.a, Layout::kRow};
    FUSEDOPS_TRY(repack(launch, job.k, &wish, 1));
  }
  Signature signature{problem->a.dtype, job.epilogue.out.dtype, /*tf32=*/false, /*batch=*/1, problem->m, problem->n,
                      problem->k};
  signature.a = Layout::kRow, signature.b = Layout::kCol, signature.out = job.out_layout;
  signature.kind = is_fp8 ? Kind::kFp8 : weight->encoding == Encoding::kInt4 ? Kind::kInt4 : Kind::kInt8;
  signature.epilogue = EpilogueTraits::of(job.epilogue);
  Plan plan;
  FUSEDOPS_TRY(choose_plan(signature, launch.device, launch.card, plan));
  if (plan.swap) swap_sides(job);
  return (is_fp8 ? launch_hopper_fp8 : launch_hopper_integer)(launch, job, plan, *weight);
}
