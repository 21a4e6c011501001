#pragma once

#include <vector>

#include "signature.h"

namespace fusedops {

struct Candidate {
  Plan plan;
  double microseconds, scratch_bytes;
};

// Every plan that can run the problem within the bound on scratch memory, cheapest first. `every_swizzle` adds the
// tile orders that only the tuner can tell apart.
std::vector<Candidate> candidates(const Signature& signature, const Card& card, bool every_swizzle);

}  // namespace fusedops
