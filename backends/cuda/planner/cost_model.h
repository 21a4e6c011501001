#pragma once

#include "costs.h"
#include "mapping.h"

namespace fusedops {

const Costs& fitted_costs();

// The modelled device time of a call with a cold cache, in microseconds.
double modelled_time(const Mapping& mapping, const CardRates& card, const Costs& costs);
double modelled_time(const LibraryMapping& mapping, const CardRates& card, const Costs& costs);

// The library's time as it is ranked. On Hopper, where our kernels' times are the better known, it must be clearly
// ahead; on cards that the constants were not fitted to, they must be.
inline double handicapped(double time, const Card& card) {
  constexpr double kHostTime = 1.5;  // a share of the 7 us by which its call is longer, which only short products feel
  return (card.capability == kH100.card.capability ? 1.1 : 0.85) * time + kHostTime;
}

}  // namespace fusedops
