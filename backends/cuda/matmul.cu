// The backend's entry: describe the product, plan it, and launch what the plan needs.
#include "describe.h"
#include "launch.h"
#include "planner/mapping.h"
#include "planner/planner.h"
#include "planner_abi.h"

namespace fusedops {
namespace {

// The scheduler counts tiles in 32 bits, so a vast batch of tiny matrices goes in several launches.
constexpr int64_t kMaxBatch = 1 << 24;

Status launch_product(const Launch& launch, const Job& job, const Plan& plan) {
  switch (kKernels[plan.kernel].family) {
#ifdef FUSEDOPS_HOPPER
    case Family::kHopper:
      return launch_hopper(launch, job, plan);
    case Family::kHopperNarrowed:
      return launch_hopper_narrowed(launch, job, plan);
    case Family::kHopperSplit:
      return launch_hopper_split(launch, job, plan);
#endif
    case Family::kPortableHalf:
      return launch_portable_half(launch, job, plan);
    case Family::kPortableTf32:
      return launch_portable_tf32(launch, job, plan);
    case Family::kPortableSplit:
      return launch_portable_split(launch, job, plan);
    case Family::kSmallHalf:
      return (job.offsets ? launch_small_grouped : launch_small_half)(launch, job, plan);
    case Family::kSmallTf32:
      return (job.offsets ? launch_small_grouped : launch_small_tf32)(launch, job, plan);
    case Family::kSmallFloat:
      return (job.offsets ? launch_small_grouped : launch_small_float)(launch, job, plan);
    case Family::kPortableThin:
      return launch_portable_thin(launch, job, plan);
    default:
      return launch_portable_float(launch, job, plan);
  }
}

// The kernel stores plain float32 sums, and a second one runs the epilogue. A swapped gated product has its two
// matrices on A's side, where no tile takes both, so the kernel runs for each.
Status launch_and_join(const Launch& launch, const Job& job, const Plan& plan) {
  const int64_t pitch = ceil_div(job.b.extent, 4) * 4;
  Matrix partial{nullptr, job.a.extent * pitch, pitch, 1, DType::kFloat32};
  const int64_t sums = job.batch * plan.slices * partial.batch_stride;
  FUSEDOPS_TRY(launch.scratch((job.a.up ? 2 : 1) * sums * 4, partial.data));
  Job bare = job;
  bare.a.up = bare.up_product = nullptr;
  bare.epilogue = {Activation::kPRelu, /*scale=*/1.0f, /*beta=*/0.0f, /*slope=*/1.0f};
  bare.epilogue.out = partial;
  bare.out_layout = Layout::kRow;
  bare.vectors_along_rows = false;
  if (plan.stack) {  // A has been repacked, so its matrices follow each other as the sums' do
    bare.a.extent *= job.batch;
    bare.batch = bare.a.count = 1, bare.a.batch_stride = 0;
  }
  FUSEDOPS_TRY(launch_product(launch, bare, plan));
  if (job.a.up) {
    bare.a.data = job.a.up, bare.follows_repack = false;
    bare.epilogue.out.data = static_cast<float*>(partial.data) + sums;
    FUSEDOPS_TRY(launch_product(launch, bare, plan));
  }
  return join_slices(launch, job, partial, plan.slices);
}

Status make_readable(const Launch& launch, Job& job, const Mapping& mapping) {
  Repack wishes[2];
  int count = 0;
  for (Operand* operand : {&job.a, &job.b}) {
    const bool is_b = operand == &job.b;
    if (mapping.repacks(is_b)) wishes[count++] = {operand, mapping.layout_as_read(is_b)};
  }
  job.follows_repack = count && mapping.spec.family == Family::kHopperSplit;
  return count ? repack(launch, job.k, wishes, count, job.follows_repack) : nullptr;
}

// Gathers a's rows, and gives the gate and up matrices the same strides if they lack them.
Status describe_operands(const Launch& launch, const MatmulProblem& problem, const MatmulExtension& extension,
                         Job& job) {
  const int64_t b_batch = extension.offsets ? extension.groups : problem.batch;
  const Matrix &b = problem.b, &b_up = extension.b_up;
  job.a = operand_of(problem.a, problem.batch, problem.m, problem.k);
  job.b = operand_of(transposed(b), b_batch, problem.n, problem.k, b_up.data);
  // A group may start at any row, which is out of line for wide loads if the columns are dense.
  if (extension.row_index || (extension.offsets && is_col_dense(job.a.layout))) {
    const Repack gather{&job.a, Layout::kRow, extension.row_index, extension.source_rows};
    FUSEDOPS_TRY(repack(launch, problem.k, &gather, 1));
  }
  if (b_up.data && (b_up.row_stride != b.row_stride || b_up.col_stride != b.col_stride ||
                    (b_batch > 1 && b_up.batch_stride != b.batch_stride))) {
    Operand up = operand_of(transposed(b_up), b_batch, problem.n, problem.k);
    up.count = job.b.count = std::max(up.count, job.b.count);
    job.b.up = nullptr;
    const Repack both[] = {{&job.b, Layout::kRow}, {&up, Layout::kRow}};
    FUSEDOPS_TRY(repack(launch, problem.k, both, 2));
    job.b.up = up.data;
  }
  return nullptr;
}

Status launch_library(const Launch& launch, Job& job, MatmulProblem problem, MatmulExtension extension) {
  Repack wishes[2];
  int count = 0;
  for (Operand* operand : {&job.a, &job.b}) {
    // BLAS needs a dense axis, and lines that do not overlap as an expanded tensor's do.
    if (!row_pitch(*operand, operand->extent, job.k) && !col_pitch(*operand, operand->extent, job.k)) {
      wishes[count++] = {operand, Layout::kRow};
    }
  }
  if (count) FUSEDOPS_TRY(repack(launch, job.k, wishes, count));
  problem.allow_tf32 = job.tf32;
  problem.a = job.a;
  problem.b = extension.b_up = transposed(job.b);
  extension.b_up.data = job.b.up;
  return run_library_plan(problem, extension, launch);
}

Status launch_kernels(const Launch& launch, Job& job, const Mapping& mapping) {
  const Plan& plan = mapping.plan;
  if (plan.swap) swap_sides(job);
  if (!finds_groups(mapping.spec))
    FUSEDOPS_TRY(list_group_spans(launch, job, plan.swap ? mapping.spec.cols : mapping.spec.rows));
  FUSEDOPS_TRY(make_readable(launch, job, mapping));
  return mapping.is_joined() ? launch_and_join(launch, job, plan) : launch_product(launch, job, plan);
}

Status run(const Launch& launch, const MatmulProblem& problem, const MatmulExtension& extension) {
  Job job = job_of(problem);
  job.offsets = extension.offsets;
  job.groups = extension.groups;
  job.up_product = extension.up_product;
  FUSEDOPS_TRY(describe_operands(launch, problem, extension, job));
  Signature signature = signature_of(job);
  signature.epilogue.follows_library = !is_bare(problem.epilogue);
  Plan plan;
  FUSEDOPS_TRY(choose_plan(signature, launch.device, launch.card, plan));
  if (plan.kernel != kLibrary) return launch_kernels(launch, job, {signature, plan});
  return launch_library(launch, job, problem, extension);
}

template <typename Pointer>
void advance(Pointer*& data, int64_t elements, DType dtype) {
  if (data) data = reinterpret_cast<Pointer*>(reinterpret_cast<uintptr_t>(data) + elements * size_of(dtype));
}

}  // namespace

Status run_kernels(const Launch& launch, Job& job) {
  const Signature signature = signature_of(job);
  Plan plan;
  FUSEDOPS_TRY(choose_plan(signature, launch.device, launch.card, plan));
  return launch_kernels(launch, job, {signature, plan});
}

}  // namespace fusedops

using namespace fusedops;

Status fusedops_matmul_extended(const MatmulProblem* problem, const MatmulExtension* extension,
                                const Context* context) {
  if (extension->offsets && problem->m >= kMax32BitExtent) return "a grouped product must have fewer than 2^31 rows";
  Launch launch;
  FUSEDOPS_TRY(prepare_launch(*context, launch));
  MatmulProblem part = *problem;
  MatmulExtension part_extension = *extension;
  for (int64_t remaining = problem->batch; remaining > 0; remaining -= kMaxBatch) {
    part.batch = std::min(remaining, kMaxBatch);
    FUSEDOPS_TRY(run(launch, part, part_extension));
    Epilogue& e = part.epilogue;
    for (Matrix* matrix : {&part.a, &part.b, &part_extension.b_up, &e.c, &e.out}) {
      advance(matrix->data, kMaxBatch * matrix->batch_stride, matrix->dtype);
    }
    for (Vector* vector : {&e.bias, &e.alpha}) advance(vector->data, kMaxBatch * vector->batch_stride, vector->dtype);
    for (void** data : {&e.preactivation, &part_extension.up_product})
      advance(*data, kMaxBatch * e.out.batch_stride, e.out.dtype);
  }
  return nullptr;
}

Status fusedops_matmul(const MatmulProblem* problem, const Context* context) {
  const MatmulExtension none{};
  return fusedops_matmul_extended(problem, &none, context);
}

Status fusedops_matmul_wins(const MatmulProblem* problem, const Context* context, bool* wins) {
  *wins = false;
  if (problem->batch > kMaxBatch) return nullptr;
  Launch launch;
  FUSEDOPS_TRY(prepare_launch(*context, launch));
  Job job = job_of(*problem);
  FUSEDOPS_TRY(describe_operands(launch, *problem, {}, job));
  Signature signature = signature_of(job);
  signature.epilogue.follows_library = false;
  Plan plan;
  FUSEDOPS_TRY(choose_plan(signature, launch.device, launch.card, plan));
  *wins = plan.kernel != kLibrary;
  return nullptr;
}
