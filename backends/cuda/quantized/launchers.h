#pragma once

#include "../../common/quantized_abi.h"
#include "../launch.h"
#include "fp8_operand.h"

namespace fusedops {

// Of the job's operand that stands for the weight, only the count and the extent matter.
Status launch_hopper_integer(const Launch& launch, const Job& job, const Plan& plan, const PackedWeight& weight);
Status launch_small_integer(const Launch& launch, const Job& job, const Plan& plan, const PackedWeight& weight);
Status launch_hopper_fp8(const Launch& launch, const Job& job, const Plan& plan, const PackedWeight& weight,
                         const hopper::Fp8Rows& tokens);

}  // namespace fusedops
