// Products whose b is a packed weight, on Hopper. docs/llm.md describes the format.
#pragma once

#include "../../common/abi.h"

namespace fusedops {

enum class Encoding : int32_t { kInt4, kInt8, kFp8 };

// Both arrays are dense and start on 16 bytes.
struct PackedWeight {
  Encoding encoding;
  int32_t group_size;  // 32, 64 or 128; 0 for a whole column
  const uint8_t* codes;
  const uint8_t* scales;
};

// The sizes of a packed [k, n] weight. Integer weights lie in strips of columns, each with codes and scales of its own.
struct PackedSizes {
  static constexpr int kStripCols = 64, kGroupBytes = kStripCols * 4;

  static constexpr int64_t padded(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

  constexpr PackedSizes(Encoding encoding, int group_size, int64_t k, int64_t n)
      : depth(padded(k, encoding == Encoding::kFp8 ? 128 : 64)),
        cols(padded(n, encoding == Encoding::kFp8 ? 4 : kStripCols)),
        groups(group_size ? padded(k, encoding == Encoding::kFp8 ? 128 : 256) / group_size : 1),
        code_bytes(depth * cols / (encoding == Encoding::kInt4 ? 2 : 1)),
        scale_bytes(groups * cols * 4) {}

  int64_t depth, cols, groups, code_bytes, scale_bytes;
};

}  // namespace fusedops

// As fusedops_matmul, with `weight` in place of problem->b. The batch is 1, k is positive, and a is float16 or bfloat16.
FUSEDOPS_EXPORT fusedops::Status fusedops_matmul_quantized(const fusedops::MatmulProblem* problem,
                                                           const fusedops::PackedWeight* weight,
                                                           const fusedops::Context* context);
