// Which kernel runs a chain, if any. The limits were fitted to timings on an H100.
#include "launchers.h"
#include "tensor_core.cuh"

namespace fusedops::mlp {
namespace {

bool is_float32(const Mlp& mlp) { return mlp.layers[0].weight.dtype == DType::kFloat32; }

// A launch for a single layer saves nothing. No kernel has a TF32 form, and wide layers are faster in that.
bool may_win(const Mlp& mlp, bool allow_tf32) { return mlp.depth > 1 && !(allow_tf32 && widest_layer(mlp) > 64); }

// Whether a block holds the first two layers, and the rows of two warpgroups.
bool fits_shared_memory(const Mlp& mlp, int device) {
  const int size = size_of(mlp.layers[0].weight.dtype);
  const auto row_bytes = [&](int index) { return ceil_div(mlp.layers[index].k * size, kRowBytes) * kRowBytes; };
  const auto weight_bytes = [&](int index) { return padded_cols(mlp.layers[index].n) * row_bytes(index); };
  const int buffer_bytes = 2 * kWarpgroupRows * (row_bytes(0) + kRowBytes);
  return weight_bytes(0) + weight_bytes(1) + buffer_bytes <= shared_limit_of(device);
}

// Each block multiplies by every weight, where separate products share them out among blocks. By FFMA, that can cost
// more than the launches saved. Separate products take longer as the rows grow, and this kernel hardly does.
bool few_rows_win(const Mlp& mlp) {
  int work = 0;  // up to 64 columns go side by side, on a multiprocessor's four schedulers
  for (int index = 0; index < mlp.depth; ++index) work += std::max(mlp.layers[index].n, 64) * mlp.layers[index].k;
  return !is_float32(mlp) || work / mlp.depth <= 4096 + 4 * mlp.m;
}

// One warpgroup takes its 64 rows through every layer alone, where separate products share out the columns too. The
// more work a row has, the more rows it takes to make up for that.
int fewest_forward_rows(const Mlp& mlp, const Matrix& x) {
  const int k = mlp.layers[0].k, width = std::max(widest_layer(mlp), k);
  if (is_float32(mlp)) return width <= 64 ? 2048 : 4096;
  // Only many warps can hide the waits for long rows that come 16 bits at a time.
  if (k > 64 && view_of(x, 0, k).piece_bytes == 0) return 16384;
  return width <= 64 ? 1 : 8 * width;
}

// The backward kernel saves two launches for each layer.
int fewest_backward_rows(const Mlp& mlp) {
  const int width = widest_layer(mlp);
  return !is_float32(mlp) || width <= 32 ? 1 : width <= 64 ? 512 : 4096;
}

}  // namespace
}  // namespace fusedops::mlp

using namespace fusedops;
using namespace fusedops::mlp;

MlpKernel fusedops_choose_mlp_kernel(const Mlp* mlp, const Matrix* x, bool allow_tf32, int32_t device) {
  Launch launch;
  if (!may_win(*mlp, allow_tf32) || prepare_launch({device}, launch)) return MlpKernel::kNone;
  if (has_few_rows(*mlp, *x, launch.card) && few_rows_win(*mlp)) return MlpKernel::kFewRows;
  const bool wins = mlp->m >= fewest_forward_rows(*mlp, *x) && fits_shared_memory(*mlp, device);
  return wins ? MlpKernel::kManyRows : MlpKernel::kNone;
}

bool fusedops_mlp_backward_wins(const Mlp* mlp, bool allow_tf32, int32_t device) {
  return may_win(*mlp, allow_tf32) && mlp->m >= fewest_backward_rows(*mlp) && fits_shared_memory(*mlp, device);
}
