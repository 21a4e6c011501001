#include "library_plan.h"

#include "divisor.cuh"
#include "epilogue.cuh"
#include "launch.cuh"
#include "pack.cuh"

namespace fusedops {
namespace {

constexpr int kThreads = 256;

// A line runs along the result's dense axis. A thread takes the same kWidth places in several lines.
template <int kWidth>
constexpr int kLinesPerThread = kWidth == 1 ? 8 : 4;

// Its matrices are [batch, lines, line length].
struct Pass {
  Epilogue epilogue;
  Matrix product;
  const float* up;  // a gated product's second matrix, laid out as `product`
  void* up_product;
  bool lines_are_columns;
  int64_t lines, threads;
  WideDivisor packs, bands;  // of a line; of a matrix's lines
};

template <typename T, int kWidth>
__device__ __forceinline__ void store(void* data, int64_t offset, const float (&values)[kWidth]) {
  if (data) Pack<T, kWidth>::rounded(values).store(static_cast<T*>(data) + offset);
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads) epilogue_pass(const Pass pass) {
  constexpr int kLines = kLinesPerThread<kWidth>;
  const Epilogue& epilogue = pass.epilogue;
  int64_t pack = block_index() * kThreads + threadIdx.x;
  wait_and_launch_dependents();
  if (pack >= pass.threads) return;
  int64_t band = pass.packs.take(pack);
  const int64_t batch = pass.bands.take(band), first_line = band * kLines, place = pack * kWidth;
  const int lines = pass.lines - first_line < kLines ? pass.lines - first_line : kLines;
  const int64_t source = offset_of(pass.product, batch, first_line, place);
  const int64_t first_target = offset_of(epilogue.out, batch, first_line, place);

  Pack<float, kWidth> products[kLines], up[kLines];
#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    if (line >= lines) break;
    products[line].load(static_cast<const float*>(pass.product.data) + source + line * pass.product.row_stride);
    if (pass.up) up[line].load(pass.up + source + line * pass.product.row_stride);
  }
  BiasAlpha vectors[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    vectors[i] = load_bias_alpha(epilogue, batch, pass.lines_are_columns ? 0 : place + i);

#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    if (line >= lines) break;
    if (pass.lines_are_columns) {
      const BiasAlpha of_line = load_bias_alpha(epilogue, batch, first_line + line);
      for (BiasAlpha& each : vectors) each = of_line;
    }
    float z[kWidth];
    for (int i = 0; i < kWidth; ++i) z[i] = scale_and_bias(epilogue, products[line][i], vectors[i]);
    if (const Matrix& c = epilogue.c; c.data) {
      for (int i = 0; i < kWidth; ++i) {
        z[i] = add_c(epilogue, z[i], load_as_float(c.data, c.dtype, offset_of(c, batch, first_line + line, place + i)));
      }
    }
    const int64_t target = first_target + line * epilogue.out.row_stride;
    store<T>(epilogue.preactivation, target, z);
    with_activation(epilogue.activation, [&](auto tag) {
      for (int i = 0; i < kWidth; ++i) z[i] = activate<decltype(tag)::value, T>(z[i], vectors[i].slope);
    });
    if (pass.up) {
      float gate[kWidth];
      for (int i = 0; i < kWidth; ++i) gate[i] = up[line][i], z[i] *= gate[i];
      store<T>(pass.up_product, target, gate);
    }
    store<T>(epilogue.out.data, target, z);
  }
}

Matrix transposed_if(bool condition, Matrix matrix) {
  if (condition) std::swap(matrix.row_stride, matrix.col_stride);
  return matrix;
}

bool lines_start_on(int64_t elements, const Matrix& matrix) {
  return (matrix.batch_stride | matrix.row_stride) % elements == 0 &&
         is_aligned(matrix.data, elements * size_of(matrix.dtype));
}

template <int kWidth>
Status launch_pass(Pass pass, int64_t batch, int64_t length, const Context& context) {
  pass.packs = WideDivisor::of(length / kWidth);
  pass.bands = WideDivisor::of(ceil_div(pass.lines, kLinesPerThread<kWidth>));
  pass.threads = batch * pass.bands.value * pass.packs.value;
  return for_element_type(pass.epilogue.out.dtype, [&](auto type) {
    return launch_blocks(epilogue_pass<decltype(type), kWidth>, ceil_div(pass.threads, kThreads), kThreads, pass,
                         context);
  });
}

void advance(void*& data, int64_t elements, DType dtype) {
  if (data) data = static_cast<char*>(data) + elements * size_of(dtype);
}

}  // namespace

Status run_library_plan(const MatmulProblem& problem, const MatmulExtension& extension, const Context& context) {
  const Matrix& out = problem.epilogue.out;
  LibraryProduct product{problem.batch, problem.m, problem.n, problem.k,         problem.a,
                         problem.b,     out,       1,         problem.allow_tf32};
  const bool gated = extension.b_up.data, by_columns = out.col_stride != 1 && problem.n > 1;
  Pass pass{problem.epilogue};
  pass.epilogue.out = transposed_if(by_columns, out);
  pass.epilogue.c = transposed_if(by_columns, problem.epilogue.c);
  pass.up_product = extension.up_product;
  pass.lines_are_columns = by_columns;

  const bool may_write_out = !gated && (row_pitch(out, problem.m, problem.n) || col_pitch(out, problem.m, problem.n));
  if (may_write_out && is_bare(problem.epilogue)) {
    product.scale = problem.epilogue.scale;
    return library_product(product, context);
  }

  const int64_t step = library_rows_at_once(problem.m, 1.0 * problem.batch * problem.m * problem.n, gated, out.dtype);
  pass.product = pass.epilogue.out;
  if (!may_write_out || out.dtype != DType::kFloat32) {
    const int64_t pitch = by_columns ? step : problem.n;
    const int64_t matrix = step * problem.n, elements = ceil_div(problem.batch * matrix, 4) * 4;
    float* scratch = static_cast<float*>(context.allocate(context.owner, (1 + gated) * elements * sizeof(float)));
    if (!scratch) return "out of memory for scratch";
    pass.product = {scratch, matrix, pitch, 1, DType::kFloat32};
    pass.up = gated ? scratch + elements : nullptr;
  }
  product.out = transposed_if(by_columns, pass.product);

  for (int64_t row = 0; row < problem.m; row += step) {
    product.m = std::min<int64_t>(step, problem.m - row);
    if (const Status failure = library_product(product, context)) return failure;
    if (gated) {
      LibraryProduct up = product;
      up.b = extension.b_up, up.out.data = const_cast<float*>(pass.up);
      if (const Status failure = library_product(up, context)) return failure;
    }
    pass.lines = by_columns ? problem.n : product.m;
    const int64_t length = by_columns ? product.m : problem.n;
    const bool in_packs = length % 4 == 0 && lines_start_on(4, pass.product) && lines_start_on(4, pass.epilogue.out);
    if (const Status failure = (in_packs ? launch_pass<4> : launch_pass<1>)(pass, problem.batch, length, context)) {
      return failure;
    }
    // Only gated products go round again, and they have no `c`.
    advance(product.a.data, step * product.a.row_stride, product.a.dtype);
    for (void** data : {&pass.epilogue.out.data, &pass.epilogue.preactivation, &pass.up_product}) {
      advance(*data, step * out.row_stride, out.dtype);
    }
  }
  return nullptr;
}

}  // namespace fusedops
