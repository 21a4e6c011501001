// The product with a packed weight.
#ifdef FUSEDOPS_HOPPER

#include "../quantized_abi.h"
#include "folding.h"
#include "predicates.h"

namespace fusedops::binding {
namespace {

bool holds(const Tensor& tensor, int64_t bytes, Device device) {
  return tensor.usable_on(device) &&
         tensor.numel() * int64_t(aoti_torch_dtype_element_size(tensor.scalar_type)) == bytes;
}

Tensor dense_copy(const Call& call, const Tensor& tensor, const Dims& sizes) {
  return call.copy(tensor, sizes, dense_strides(sizes));
}

// A copy if the kernels cannot read a packed array where it lies; otherwise None.
Tensor copy_if_unreadable(const Call& call, const Tensor& tensor) {
  if (is_contiguous(tensor) && reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0) return {};
  return dense_copy(call, tensor, {tensor.sizes, tensor.dim});
}

void launch(const Call& call, const Tensor& a, const Tensor& c, const Tensor& out, MatmulProblem& problem,
            const PackedWeight& weight) {
  Folding<3> folding;
  for (int64_t from_end = out.dim - 1; from_end > 0; --from_end) {
    folding.add(out.size(-1 - from_end),
                {broadcast_stride(a, from_end), broadcast_stride(c, from_end), broadcast_stride(out, from_end)});
  }
  if (folding.count() > 1) {
    const Tensor new_c = c ? dense_copy(call, c, {out.sizes, out.dim}) : Tensor();
    return launch(call, dense_copy(call, a, {a.sizes, a.dim}), new_c, out, problem, weight);
  }
  problem.m = folding.rows.size;
  problem.a = folding.matrix(0, a, problem.k);
  problem.epilogue.c = folding.matrix(1, c, problem.n);
  problem.epilogue.out = folding.matrix(2, out, problem.n);
  problem.b.dtype = problem.a.dtype;
  call.check(problem.k ? fusedops_matmul_quantized(&problem, &weight, call.context())
                       : fusedops_matmul(&problem, call.context()));
}

// c has the result's sizes.
Tensor quantized_matmul(const Tensor& a, const Tensor& codes, const Tensor& scales, const OptionalTensor& bias,
                        const OptionalTensor& alpha, const OptionalTensor& c, int64_t encoding, int64_t group_size,
                        int64_t n, int64_t activation, double slope, double scale, double beta, bool float32_out) {
  const Device device = a.device;
  if (!a.dtype || a.dtype == DType::kFloat32 || !a.usable_on(device) || a.dim < 1 || n < 0) return {};
  if (encoding < 0 || encoding > int(Encoding::kFp8)) return {};
  if (group_size != 0 && group_size != 32 && group_size != 64 && group_size != 128) return {};
  const PackedSizes packed(Encoding(encoding), group_size, a.size(-1), n);
  if (!holds(codes, packed.code_bytes, device) || !holds(scales, packed.strips * packed.strip_scale_bytes, device))
    return {};
  if (Encoding(encoding) != Encoding::kFp8 && scales.dtype != a.dtype) return {};
  Dims sizes(a.sizes, a.dim);
  sizes[a.dim - 1] = n;
  const auto bias_vector = column_vector(bias, n, *a.dtype, device, /*may_repeat=*/false);
  const auto alpha_vector = column_vector(alpha, n, *a.dtype, device, /*may_repeat=*/true);
  if (!bias_vector || !alpha_vector || (c && !(is_term(c, a) && has_sizes(c, sizes)))) return {};

  const Call call(device);
  Tensor out = call.empty(sizes, dense_strides(sizes), float32_out ? DType::kFloat32 : *a.dtype);
  if (out.numel() == 0) return out;
  const Tensor new_codes = copy_if_unreadable(call, codes), new_scales = copy_if_unreadable(call, scales);
  const PackedWeight weight{Encoding(encoding), int32_t(group_size),
                            static_cast<const uint8_t*>((new_codes ? new_codes : codes).data),
                            static_cast<const uint8_t*>((new_scales ? new_scales : scales).data)};
  MatmulProblem problem{/*batch=*/1, /*m=*/0, n, a.size(-1)};
  problem.epilogue = {Activation(activation), float(scale), float(beta), float(slope), *bias_vector, *alpha_vector};
  launch(call, a, c, out, problem, weight);
  return out;
}

// The usual call. Each argument that Python passes costs time.
Tensor quantized_matmul_shortcut(const Tensor& a, const Tensor& codes, const Tensor& scales, int64_t encoding,
                                 int64_t group_size, int64_t n, const OptionalTensor& bias, int64_t activation,
                                 bool float32_out, const OptionalTensor& alpha, double slope) {
  return quantized_matmul(a, codes, scales, bias, alpha, {}, encoding, group_size, n, activation, slope, 1, 1,
                          float32_out);
}

}  // namespace

FUSEDOPS_BIND(quantized_matmul_shortcut,
              "(Tensor a, Tensor codes, Tensor scales, int encoding, int group_size, int n, Tensor? bias=None, "
              "int activation=0, bool float32_out=False, Tensor? alpha=None, float slope=0.0) -> Tensor?");
FUSEDOPS_BIND(
    quantized_matmul,
    "(Tensor a, Tensor codes, Tensor scales, Tensor? bias, Tensor? alpha, Tensor? c, int encoding, "
    "int group_size, int n, int activation, float slope, float scale, float beta, bool float32_out) -> Tensor?");

}  // namespace fusedops::binding

#endif
