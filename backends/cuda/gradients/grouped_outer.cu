// The weight gradient of a grouped product. Halves run on a Hopper kernel where there is one. The rest is the portable
// kernel's block, on the part of K that its group owns.
#include "../../common/gradients_abi.h"
#include "../../common/launch.cuh"
#include "../describe.h"
#include "../planner/planner.h"
#include "../portable/kernel.cuh"

namespace fusedops::portable {
namespace {

// A family's first row is its largest tile.
constexpr int first_of(Family family) {
  int index = 0;
  while (kKernels[index].family != family) ++index;
  return index;
}

template <typename T>
using OuterBlock = Block<T, first_of(sizeof(T) == 4 ? Family::kPortableFloat : Family::kPortableHalf)>;

struct OuterParams {
  Job job;
  Schedule schedule;
  const int32_t* offsets;
};

template <typename T, typename B = OuterBlock<T>>
__global__ void __launch_bounds__(kThreads, B::kBlocksPerSm) grouped_outer(const __grid_constant__ OuterParams params) {
  extern __shared__ __align__(16) uint8_t shared[];
  // What the host has already arranged is said again here, which spares the compiler every other case.
  Job job{};
  job.a = params.job.a, job.b = params.job.b;
  job.a.layout = job.b.layout = Layout::kCol;
  job.a.up = job.b.up = nullptr;
  job.epilogue = {Activation::kPRelu, /*scale=*/1.0f, /*beta=*/0.0f, /*slope=*/1.0f};
  job.epilogue.out = params.job.epilogue.out;
  job.out_layout = params.job.out_layout;
  job.tf32 = params.job.tf32;
  Tile tile;
  Scheduler(job, params.schedule).next(tile);
  griddepcontrol_wait();

  int begin = 0;
  for (int group = threadIdx.x % 32; group < tile.batch; group += 32) begin = max(begin, params.offsets[group]);
  begin = min(int64_t{__reduce_max_sync(kWholeWarp, begin)}, params.job.k);
  job.k = min(int64_t{max(params.offsets[tile.batch], begin)}, params.job.k) - begin;
  job.a.data = static_cast<T*>(job.a.data) + begin * job.a.col_stride;
  job.b.data = static_cast<T*>(job.b.data) + begin * job.b.col_stride;
  tile.batch = tile.b_batch = tile.first_block = 0;
  tile.blocks = ceil_div(job.k, B::kBlockK);
  B(job, tile, shared).run();
}

}  // namespace
}  // namespace fusedops::portable

using namespace fusedops;

Status fusedops_grouped_outer(const MatmulProblem* problem, const int32_t* offsets, const Context* context) {
  Launch launch;
  FUSEDOPS_TRY(prepare_launch(*context, launch));
  Job job = job_of(*problem);
  job.a = operand_of(problem->a, 1, problem->m, problem->k);
  job.b = operand_of(transposed(problem->b), 1, problem->n, problem->k);
  for (Operand* operand : {&job.a, &job.b}) {
    const Repack wish{operand, Layout::kCol};
    if (operand->layout != Layout::kCol && job.k > 0) FUSEDOPS_TRY(repack(launch, job.k, &wish, 1));
  }
#ifdef FUSEDOPS_HOPPER
  if (problem->a.dtype != DType::kFloat32 && job.k < kMax32BitExtent) {
    Job grouped = job;
    grouped.offsets = offsets, grouped.groups = job.batch, grouped.groups_along_k = true;
    Plan plan;
    FUSEDOPS_TRY(choose_plan(signature_of(grouped), launch.device, launch.card, plan));
    if (uses_tma(kKernels[plan.kernel])) {
      FUSEDOPS_TRY(list_group_spans(launch, grouped, 1));
      return launch_hopper(launch, grouped, plan);
    }
  }
#endif
  return for_element_type(problem->a.dtype, [&](auto type) -> Status {
    using T = decltype(type);
    using B = portable::OuterBlock<T>;
    if (job.batch * ceil_div(problem->m, B::kRows) * ceil_div(problem->n, B::kCols) > INT32_MAX)
      return "too many tiles";
    Plan plan{};
    plan.multicast = plan.split = plan.slices = plan.swizzle = 1;
    const portable::OuterParams params{job, Schedule::of(job, plan, B::kRows, B::kCols, B::kBlockK), offsets};
    return launch_kernel<portable::grouped_outer<T>>(
        launch, {params.schedule.units, portable::kThreads, B::kSharedBytes}, params);
  });
}
