#pragma once

#include "signature.h"

namespace fusedops {

// The forced plan, else the pinned one, else the cheapest. Each thread remembers its choices.
Status choose_plan(const Signature& signature, int device, const Card& card, Plan& plan);

}  // namespace fusedops
