// The pass that brings a to e4m3, with a scale for every kFp8BlockK values of a row.
#pragma once

#include "../launch.h"
#include "stages.h"

namespace fusedops::hopper {

// codes[padded_rows, K padded to whole groups] and scales[groups, padded_rows], in scratch memory.
struct Fp8Rows {
  uint8_t* codes;
  float* scales;
  int padded_rows;
};

Status quantize_to_fp8(const Launch& launch, const Operand& source, int64_t k, Fp8Rows& result);

}  // namespace fusedops::hopper
