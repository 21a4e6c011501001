#pragma once

#include "mapping.h"

namespace fusedops {

// The modelled device time of a call with a cold cache, in microseconds.
double modelled_time(const Mapping& mapping, const Card& card);
double modelled_time(const LibraryMapping& mapping, const Card& card);

}  // namespace fusedops
