// The choice between our GEMM and the library, for products that are too large to run on the model.
#include "rocm/library_choice_hip.h"

using namespace fusedops;
using namespace fusedops::rocm;

FUSEDOPS_EXPORT bool goes_to_library(int capability, int compute_units, int batch, int m, int n, int k, DType dtype,
                                     Activation activation, bool gated, bool allow_tf32) {
  MatmulProblem problem{batch, m, n, k};
  problem.a.dtype = problem.epilogue.out.dtype = dtype;
  problem.epilogue.activation = activation;
  problem.epilogue.scale = 1;
  problem.allow_tf32 = allow_tf32;
  const Plan plan = make_plan(batch, m, n << gated, k, size_of(dtype), compute_units);
  return library_is_faster(problem, gated, plan, {capability, compute_units});
}
