#pragma once

#include "costs.h"
#include "mapping.h"

namespace fusedops {

const Costs& fitted_costs();

// The modelled device time of a call with a cold cache, in microseconds.
double modelled_time(const Mapping& mapping, const CardRates& card, const Costs& costs);
double modelled_time(const LibraryMapping& mapping, const CardRates& card, const Costs& costs);

// The library's time as it is ranked. On Hopper, where our kernels' times are the better known, it must be clearly
// ahead; on cards that the constants were not fitted to, they must be. A declined call also costs its caller host time.
inline double handicapped(double time, const Signature& signature, const Card& card) {
  if (card.capability != kH100.card.capability) return 0.85 * time;
  return 1.1 * time + (signature.may_decline ? 1.5 : 0);
}

}  // namespace fusedops
