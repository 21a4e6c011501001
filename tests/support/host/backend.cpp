// The backend ABI in plain loops on the CPU, so that the real binding can be tested without a GPU. It also enforces
// the ABI's preconditions, and shows tests the latest problem that it was given.
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cmath>

#include "../../../backends/common/backward_abi.h"
#include "../../../backends/common/library_plan.h"
#include "../../../backends/common/prelu_abi.h"

using namespace fusedops;

struct HostRecord {
  int64_t scratch_bytes;  // set by a test: what each product asks the binding for
  int64_t products, batch, m, n, k, a_data, b_data, allow_tf32;
};

namespace {

HostRecord record;

template <typename Body>
auto with_element(const void* data, DType dtype, int64_t offset, Body body) {
  void* base = const_cast<void*>(data);
  if (dtype == DType::kFloat16) return body(static_cast<c10::Half*>(base)[offset]);
  if (dtype == DType::kBFloat16) return body(static_cast<c10::BFloat16*>(base)[offset]);
  return body(static_cast<float*>(base)[offset]);
}

double load(const void* data, DType dtype, int64_t offset) {
  return with_element(data, dtype, offset, [](auto& element) { return static_cast<float>(element); });
}

void store(void* data, DType dtype, int64_t offset, float value) {
  if (data) with_element(data, dtype, offset, [value](auto& element) { element = value; });
}

int64_t offset_of(const Matrix& matrix, int64_t batch, int64_t row, int64_t col) {
  return batch * matrix.batch_stride + row * matrix.row_stride + col * matrix.col_stride;
}

double load(const Matrix& matrix, int64_t batch, int64_t row, int64_t col) {
  return matrix.data ? load(matrix.data, matrix.dtype, offset_of(matrix, batch, row, col)) : 0;
}

double load(const Vector& vector, int64_t col, double absent) {
  return vector.data ? load(vector.data, vector.dtype, col * vector.stride) : absent;
}

double sigmoid(double z) { return 1 / (1 + std::exp(-z)); }
double normal_cdf(double z) { return 0.5 * std::erfc(-z * M_SQRT1_2); }
constexpr double kGeluLinear = 1.5957691216057308, kGeluCubic = 0.044715 * kGeluLinear;
double tanh_cdf(double z) { return sigmoid(z * (kGeluLinear + kGeluCubic * z * z)); }

double activate(Activation activation, double z, double slope) {
  if (activation == Activation::kPRelu) return z > 0 ? z : slope * z;
  if (activation == Activation::kRelu) return z < 0 ? 0 : z;
  if (activation == Activation::kGelu) return z * normal_cdf(z);
  if (activation == Activation::kGeluTanh) return z * tanh_cdf(z);
  if (activation == Activation::kSilu) return z * sigmoid(z);
  if (activation == Activation::kTanh) return std::tanh(z);
  return activation == Activation::kSigmoid ? sigmoid(z) : z;
}

double derivative(Activation activation, double saved, double slope) {
  if (activation == Activation::kPRelu) return saved > 0 ? 1 : slope;
  if (activation == Activation::kRelu) return saved > 0;
  if (activation == Activation::kGelu) return normal_cdf(saved) + saved * std::exp(-saved * saved / 2) / sqrt(2 * M_PI);
  if (activation == Activation::kGeluTanh) {
    return tanh_cdf(saved) * (1 + saved * tanh_cdf(-saved) * (kGeluLinear + 3 * kGeluCubic * saved * saved));
  }
  if (activation == Activation::kSilu) return sigmoid(saved) * (1 + saved * sigmoid(-saved));
  if (activation == Activation::kTanh) return 1 - saved * saved;
  return activation == Activation::kSigmoid ? saved * (1 - saved) : 1;
}

}  // namespace

FUSEDOPS_EXPORT HostRecord* fusedops_host_record() { return &record; }

int32_t fusedops_device_count() { return 1; }

Status fusedops_matmul(const MatmulProblem* problem, const Context* context) {
  const auto& [batches, m, n, k, a, b, epilogue, allow_tf32] = *problem;
  const Matrix& out = epilogue.out;
  if (batches < 1 || m < 1 || n < 1) return "the problem is empty";
  if (out.row_stride != 1 && out.col_stride != 1) return "the output is dense along neither axis";
  record = {record.scratch_bytes, record.products + 1, batches, m, n, k, int64_t(a.data), int64_t(b.data), allow_tf32};
  if (record.scratch_bytes) {
    const void* scratch = context->allocate(context->owner, record.scratch_bytes);
    if (!scratch || uintptr_t(scratch) % 256) return "no aligned scratch memory";
  }
  for (int64_t index = 0; index < batches * m * n; ++index) {
    const int64_t batch = index / (m * n), row = index / n % m, col = index % n;
    double z = 0;
    for (int64_t depth = 0; depth < k; ++depth) z += load(a, batch, row, depth) * load(b, batch, depth, col);
    z = epilogue.scale * z + load(epilogue.bias, col, -0.0);
    if (epilogue.c.data) z += epilogue.beta * load(epilogue.c, batch, row, col);
    const int64_t offset = offset_of(out, batch, row, col);
    store(epilogue.preactivation, out.dtype, offset, z);
    store(out.data, out.dtype, offset, activate(epilogue.activation, z, load(epilogue.alpha, col, epilogue.slope)));
  }
  return nullptr;
}

Status fusedops_matmul_wins(const MatmulProblem*, const Context*, bool* wins) {
  *wins = true;
  return nullptr;
}

Status fusedops_activation_backward(const ActivationBackwardProblem* problem, const Context*) {
  const auto& [batches, m, n, activation, slope, alpha, grads, saved, dz, dbias, dalpha, single_slope, bias] = *problem;
  if (batches < 1 || m < 1 || n < 1) return "the problem is empty";
  if (dz.data && dz.dtype != grads.dtype && grads.dtype != DType::kFloat32) return "dz must have the dtype of grad";
  double alpha_sum = 0;
  for (int64_t col = 0; col < n; ++col) {
    double bias_sum = 0;
    if (!single_slope) alpha_sum = 0;
    for (int64_t index = 0; index < batches * m; ++index) {
      const int64_t batch = index / m, row = index % m;
      const double grad = load(grads, batch, row, col), value = load(saved, batch, row, col) + load(bias, col, 0);
      const double result = grad * derivative(activation, value, load(alpha, col, slope));
      store(dz.data, dz.dtype, offset_of(dz, batch, row, col), result);
      bias_sum += result;
      alpha_sum += value > 0 ? 0 : grad * value;
    }
    store(dbias.data, dbias.dtype, col, bias_sum);
    store(dalpha.data, dalpha.dtype, single_slope ? 0 : col, alpha_sum);
  }
  return nullptr;
}

Status fusedops_prelu(const PReluProblem* problem, const Context*) {
  const auto& [outer, channels, inner, dtype, x, out, bias, alpha, slope] = *problem;
  if (outer < 1 || channels < 1 || inner < 1) return "the problem is empty";
  if (uintptr_t(x) % 16 || uintptr_t(out) % 16) return "an array is not aligned";
  for (int64_t index = 0; index < outer * channels * inner; ++index) {
    const int64_t channel = index / inner % channels;
    const double z = load(x, dtype, index) + load(bias, channel, -0.0);
    store(out, dtype, index, activate(Activation::kPRelu, z, load(alpha, channel, slope)));
  }
  return nullptr;
}
