#pragma once

#include "binding.h"

namespace fusedops::binding {

// activation(scale * (a @ b) + bias + beta * c), and z if it is to be kept; both None if the operands do not fit.
std::array<Tensor, 2> matmul(const Tensor& a, const Tensor& b, const OptionalTensor& bias, const OptionalTensor& alpha,
                             const OptionalTensor& c, int64_t activation, double slope, double scale, double beta,
                             bool float32_out, bool transposed_out, bool allow_tf32, bool keep_preactivation);

}  // namespace fusedops::binding
