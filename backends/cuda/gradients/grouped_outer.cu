// The weight gradient of a grouped product: a batch of products, each over the part of K that its group owns.
#include "../../common/gradients_abi.h"
#include "../describe.h"
#include "../launch.h"

using namespace fusedops;

Status fusedops_grouped_outer(const MatmulProblem* problem, const int32_t* offsets, const Context* context) {
  if (problem->k >= kMax32BitExtent) return "a grouped product must have fewer than 2^31 rows";
  Launch launch;
  FUSEDOPS_TRY(prepare_launch(*context, launch));
  Job job = job_of(*problem);
  job.a = operand_of(problem->a, 1, problem->m, problem->k);
  job.b = operand_of(transposed(problem->b), 1, problem->n, problem->k);
  // A group may start at any K, which is out of line for wide loads unless K is the outer axis.
  for (Operand* operand : {&job.a, &job.b}) {
    const Repack wish{operand, Layout::kCol};
    if (operand->layout != Layout::kCol && job.k > 0) FUSEDOPS_TRY(repack(launch, job.k, &wish, 1));
  }
  job.offsets = offsets, job.groups = job.batch, job.groups_along_k = true;
  return run_kernels(launch, job);
}
