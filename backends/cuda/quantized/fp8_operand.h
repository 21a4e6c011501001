// An operand in e4m3 with a scale for each group along K. Weights are stored so, and a is brought there on the way.
#pragma once

#include "../launch.h"
#include "abi.h"

namespace fusedops::hopper {

constexpr int kFp8Depth = 128;  // of a stage, and of a's groups unless the weight's are smaller

// Makes `packed` the quantised form of `source`, in scratch memory.
Status quantize_to_fp8(const Launch& launch, const Operand& source, int64_t depth, int group_size, PackedWeight& packed);

}  // namespace fusedops::hopper
