// The entry for packed weights: describe the product, plan it, and launch it.
#include "../describe.h"
#include "../planner/planner.h"
#include "launchers.h"

namespace fusedops {
namespace {

Signature quantized_signature(const Job& job, Encoding encoding) {
  Signature signature = signature_of(job);
  signature.a = Layout::kRow, signature.b = Layout::kCol;
  signature.kind = encoding == Encoding::kFp8 ? Kind::kFp8 : encoding == Encoding::kInt4 ? Kind::kInt4 : Kind::kInt8;
  if (job.offsets) signature.batch = std::max(job.groups, 2);  // a batch is what marks it as grouped
  return signature;
}

}  // namespace
}  // namespace fusedops

using namespace fusedops;

Status fusedops_matmul_quantized(const MatmulProblem* problem, const MatmulExtension* extension,
                                 const PackedWeight* weight, const PackedWeight* up_weight, const Context* context) {
  Launch launch;
  FUSEDOPS_TRY(prepare_launch(*context, launch));
  Job job = job_of(*problem);
  job.offsets = extension->offsets, job.groups = extension->groups;
  job.a = operand_of(problem->a, 1, problem->m, job.k);
  job.b = operand_of({nullptr, problem->n * job.k, job.k, 1, job.a.dtype}, std::max(job.groups, 1), problem->n, job.k);
  if (job.b.count * job.b.extent > kMax32BitExtent) return "a quantised weight must have fewer than 2^31 columns";
  const bool is_fp8 = weight->encoding == Encoding::kFp8;
  if (extension->row_index || (!is_fp8 && job.a.layout != Layout::kRow)) {
    const Repack wish{&job.a, Layout::kRow, extension->row_index, extension->source_rows};
    FUSEDOPS_TRY(repack(launch, job.k, &wish, 1));
  }
  Plan plan;
  FUSEDOPS_TRY(choose_plan(quantized_signature(job, weight->encoding), launch.device, launch.card, plan));
  hopper::Fp8Rows tokens;
  if (is_fp8) FUSEDOPS_TRY(hopper::quantize_to_fp8(launch, job.a, job.k, tokens));
  if (plan.swap) swap_sides(job);
  const KernelSpec& spec = kKernels[plan.kernel];
  FUSEDOPS_TRY(list_group_spans(launch, job, plan.swap ? spec.cols : spec.rows));
  const auto multiply = [&](const Job& job, const PackedWeight& weight) {
    if (is_fp8) return launch_hopper_fp8(launch, job, plan, weight, tokens);
    return (is_small(spec) ? launch_small_integer : launch_hopper_integer)(launch, job, plan, weight);
  };
  // Each weight is read once either way, and the second launch starts while the first ends.
  if (up_weight) {
    Matrix sums = job.epilogue.out;
    sums.dtype = DType::kFloat32;
    FUSEDOPS_TRY(launch.scratch(problem->m * problem->n * sizeof(float), sums.data));
    Job up = job;
    up.epilogue = {Activation::kPRelu, /*scale=*/1.0f, /*beta=*/0.0f, /*slope=*/1.0f};
    up.epilogue.out = sums;
    FUSEDOPS_TRY(multiply(up, *up_weight));
    job.up_in_memory = static_cast<const float*>(sums.data);
  }
  return multiply(job, *weight);
}
