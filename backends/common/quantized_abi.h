// Products whose b is a packed weight, on Hopper. docs/llm.md describes the format.
#pragma once

#include "abi.h"

namespace fusedops {

enum class Encoding : int32_t { kInt4, kInt8, kFp8 };

// Both arrays are dense and start on 16 bytes.
struct PackedWeight {
  Encoding encoding;
  int32_t group_size;  // 32, 64 or 128; 0 for a whole column
  const uint8_t* codes;
  const uint8_t* scales;

  // k >> group_shift() is the group that k lies in.
  int group_shift() const { return group_size ? __builtin_ctz(group_size) : 31; }
};

// The sizes of a packed [k, n] weight. It lies in strips of columns, each with codes and scales of its own.
struct PackedSizes {
  static constexpr int kIntegerStrip = 64, kFp8Strip = 128;
  static constexpr int kGroupBytes = kIntegerStrip * 4;  // the scales and zero points of one group of a strip

  constexpr PackedSizes(Encoding encoding, int group_size, int64_t unpadded_k, int64_t n) {
    const auto padded = [](int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; };
    if (encoding == Encoding::kFp8) {
      k = padded(unpadded_k, 128), strips = padded(n, kFp8Strip) / kFp8Strip;
      code_bytes = k * n;
      strip_scale_bytes = (k / 32 + kFp8Strip) * 4;
    } else {
      k = padded(unpadded_k, 64), strips = padded(n, kIntegerStrip) / kIntegerStrip;
      code_bytes = k * strips * kIntegerStrip / (encoding == Encoding::kInt4 ? 2 : 1);
      strip_scale_bytes = (group_size ? padded(k, 256) / group_size : 1) * kGroupBytes;
    }
  }

  int64_t k = 0, strips = 0, code_bytes = 0, strip_scale_bytes = 0;
};

}  // namespace fusedops

// As fusedops_matmul_extended, with packed weights of one format in place of b and, if it is not null, b_up. The batch
// is 1, k is positive, a is float16 or bfloat16, and the result has dense rows with no gaps. The matrices of a grouped
// product lie side by side in one weight, each on whole strips.
FUSEDOPS_EXPORT fusedops::Status fusedops_matmul_quantized(const fusedops::MatmulProblem* problem,
                                                           const fusedops::MatmulExtension* extension,
                                                           const fusedops::PackedWeight* weight,
                                                           const fusedops::PackedWeight* up_weight,
                                                           const fusedops::Context* context);
