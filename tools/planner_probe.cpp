// The planner's cost model with constants that fit_planner.py can vary. It needs no CUDA toolkit.
#include <deque>

#include "../backends/cuda/planner/candidates.h"
#include "../backends/cuda/planner/cost_model.h"

using namespace fusedops;

namespace {

struct Timing {
  Signature signature;
  Plan plan;
  std::optional<Mapping> mapping;  // of a kernel's plan
};

std::deque<Timing> timings;
Signature problem;
std::vector<Candidate> offered;

}  // namespace

// Starts a problem, with the traits that a signature's text leaves out.
FUSEDOPS_EXPORT bool start_problem(const char* text, bool bare, bool nonlinear) {
  const std::optional<Signature> signature = parse_signature(text);
  if (!signature) return false;
  problem = *signature;
  if (bare) problem.epilogue.has_vectors = problem.epilogue.follows_library = false;
  if (nonlinear) problem.epilogue.activation = Activation::kGelu;
  offered = candidates(problem, kH100.card, true);
  return true;
}

// Adds one of its plans, unless the planner no longer offers it.
FUSEDOPS_EXPORT bool add_plan(const char* text) {
  const std::optional<Plan> plan = parse_plan(text);
  for (const Candidate& candidate : offered) {
    if (!plan || candidate.plan.kernel != plan->kernel || to_text(candidate.plan) != text) continue;
    Timing& timing = timings.emplace_back(Timing{problem, *plan});
    if (plan->kernel != kLibrary) timing.mapping.emplace(Mapping{timing.signature, timing.plan});
    return true;
  }
  return false;
}

FUSEDOPS_EXPORT double library_as_ranked(double time) { return handicapped(time, kH100.card); }

// The modelled times of the plans at `indices`, when `values` stand for the numbers in costs.inc.
FUSEDOPS_EXPORT void model(const double* values, const int64_t* indices, int64_t count, double* times) {
  const Costs costs = {
#include "variable_costs.inc"
  };
  for (int64_t i = 0; i < count; ++i) {
    const Timing& timing = timings[indices[i]];
    times[i] = timing.mapping ? modelled_time(*timing.mapping, kH100, costs)
                              : library_as_ranked(modelled_time(LibraryMapping{timing.signature}, kH100, costs));
  }
}
