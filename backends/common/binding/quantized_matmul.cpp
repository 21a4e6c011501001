// The product with a packed weight.
#ifdef FUSEDOPS_HOPPER

#include "../quantized_abi.h"
#include "folding.h"
#include "grouping.h"

namespace fusedops::binding {
namespace {

bool holds(const Tensor& tensor, int64_t bytes, Device device) {
  return tensor.usable_on(device) &&
         tensor.numel() * int64_t(aoti_torch_dtype_element_size(tensor.scalar_type)) == bytes;
}

Tensor dense_copy(const Call& call, const Tensor& tensor, const Dims& sizes) {
  return call.copy(tensor, sizes, dense_strides(sizes));
}

// A weight's tensors, or copies where the kernels cannot read them as they lie.
class ReadableWeight {
 public:
  ReadableWeight(const Call& call, Encoding encoding, int group_size, const Tensor& codes, const Tensor& scales)
      : weight{encoding, group_size, readable(call, codes, copies_[0]), readable(call, scales, copies_[1])} {}

 private:
  static const uint8_t* readable(const Call& call, const Tensor& tensor, Tensor& copy) {
    if (tensor && !(is_contiguous(tensor) && reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0)) {
      copy = dense_copy(call, tensor, {tensor.sizes, tensor.dim});
    }
    return static_cast<const uint8_t*>((copy ? copy : tensor).data);
  }

  Tensor copies_[2];

 public:
  const PackedWeight weight;
};

// Fills in the problem's rows and matrices, and passes it to `launch`.
template <typename Launch>
void with_rows_folded(const Call& call, const Tensor& a, const Tensor& c, const Tensor& out, MatmulProblem& problem,
                      Launch launch) {
  Folding<3> folding;
  for (int64_t from_end = out.dim - 1; from_end > 0; --from_end) {
    folding.add(out.size(-1 - from_end),
                {broadcast_stride(a, from_end), broadcast_stride(c, from_end), broadcast_stride(out, from_end)});
  }
  if (folding.count() > 1) {
    const Tensor new_c = c ? dense_copy(call, c, {out.sizes, out.dim}) : Tensor();
    return with_rows_folded(call, dense_copy(call, a, {a.sizes, a.dim}), new_c, out, problem, launch);
  }
  problem.m = folding.rows.size;
  problem.a = folding.matrix(0, a, problem.k);
  problem.epilogue.c = folding.matrix(1, c, problem.n);
  problem.epilogue.out = folding.matrix(2, out, problem.n);
  launch();
}

// c has the result's sizes. A grouped product has n columns for each offset, and its bias may have a row for each.
Tensor quantized_matmul(const Tensor& a, const Tensor& codes, const Tensor& scales, const OptionalTensor& bias,
                        const OptionalTensor& alpha, const OptionalTensor& c, int64_t encoding_code, int64_t group_size,
                        int64_t n, int64_t activation, double slope, double scale, double beta, bool float32_out,
                        const OptionalTensor& up_codes, const OptionalTensor& up_scales, const OptionalTensor& offsets,
                        const OptionalTensor& row_index) {
  const Device device = a.device;
  if (!a.dtype || a.dtype == DType::kFloat32 || !a.usable_on(device) || a.dim < 1 || n < 0) return {};
  if (encoding_code < 0 || encoding_code > int(Encoding::kFp8)) return {};
  if (group_size != 0 && group_size != 32 && group_size != 64 && group_size != 128) return {};
  if (offsets && (!is_index(offsets, aoti_torch_dtype_int32(), device) || a.dim != 2 || c || alpha)) return {};
  if (row_index && !(offsets && is_index(row_index, aoti_torch_dtype_int64(), device))) return {};
  const Encoding encoding = Encoding(encoding_code);
  const int64_t k = a.size(-1), groups = offsets ? offsets.size(0) : 1;
  const int strip = encoding == Encoding::kFp8 ? PackedSizes::kFp8Strip : PackedSizes::kIntegerStrip;
  if (groups < 1 || groups > INT32_MAX || (groups > 1 && n % strip) || (!k && (offsets || up_codes))) return {};
  const PackedSizes packed(encoding, group_size, k, groups * n);
  const auto is_weight = [&](const Tensor& codes, const Tensor& scales) {
    return holds(codes, packed.code_bytes, device) && holds(scales, packed.strips * packed.strip_scale_bytes, device) &&
           (encoding == Encoding::kFp8 || scales.dtype == a.dtype);
  };
  if (!is_weight(codes, scales) || (up_codes && !(up_scales && is_weight(up_codes, up_scales)))) return {};
  Dims sizes(a.sizes, a.dim);
  sizes[a.dim - 1] = n;
  if (row_index) sizes[0] = row_index.size(0);
  const auto bias_vector =
      offsets ? grouped_bias(bias, a, groups, n) : column_vector(bias, n, *a.dtype, device, /*may_repeat=*/false);
  const auto alpha_vector = column_vector(alpha, n, *a.dtype, device, /*may_repeat=*/true);
  if (!bias_vector || !alpha_vector || (c && !(is_term(c, a) && has_sizes(c, sizes)))) return {};

  const Call call(device);
  Tensor out = call.empty(sizes, dense_strides(sizes), float32_out ? DType::kFloat32 : *a.dtype);
  if (out.numel() == 0) return out;
  const ReadableWeight b(call, encoding, group_size, codes, scales),
      up(call, encoding, group_size, up_codes, up_scales);
  MatmulProblem problem{/*batch=*/1, sizes[0], n, k};
  problem.b.dtype = *a.dtype;
  problem.epilogue = {Activation(activation), float(scale), float(beta), float(slope), *bias_vector, *alpha_vector};
  const MatmulExtension extension = offsets ? grouping_of(a, offsets, row_index) : MatmulExtension{};
  const auto launch = [&] {
    call.check(
        k ? fusedops_matmul_quantized(&problem, &extension, &b.weight, up_codes ? &up.weight : nullptr, call.context())
          : fusedops_matmul(&problem, call.context()));
  };
  if (offsets) {
    problem.a = grouped_rows(a, offsets);
    problem.epilogue.out = {out.data, 0, n, 1, *out.dtype};
    launch();
  } else {
    with_rows_folded(call, a, c, out, problem, launch);
  }
  return out;
}

// The usual call. Each argument that Python passes costs time.
Tensor quantized_matmul_shortcut(const Tensor& a, const Tensor& codes, const Tensor& scales, int64_t encoding,
                                 int64_t group_size, int64_t n, const OptionalTensor& bias, int64_t activation,
                                 bool float32_out, const OptionalTensor& alpha, double slope) {
  return quantized_matmul(a, codes, scales, bias, alpha, {}, encoding, group_size, n, activation, slope, 1, 1,
                          float32_out, {}, {}, {}, {});
}

}  // namespace

FUSEDOPS_BIND(quantized_matmul_shortcut,
              "(Tensor a, Tensor codes, Tensor scales, int encoding, int group_size, int n, Tensor? bias=None, "
              "int activation=0, bool float32_out=False, Tensor? alpha=None, float slope=0.0) -> Tensor?");
FUSEDOPS_BIND(quantized_matmul,
              "(Tensor a, Tensor codes, Tensor scales, Tensor? bias, Tensor? alpha, Tensor? c, int encoding, "
              "int group_size, int n, int activation, float slope, float scale, float beta, bool float32_out, "
              "Tensor? up_codes, Tensor? up_scales, Tensor? offsets, Tensor? row_index) -> Tensor?");

}  // namespace fusedops::binding

#endif
