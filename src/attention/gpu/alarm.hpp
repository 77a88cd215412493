// How a kernel tells a later one that some result of the call came out not finite.
#pragma once

#include "base/strided.hpp"

namespace attentile::cuda {

// A word of the workspace. It needs no zeroing, because only one bit pattern means "raised", and a
// false alarm costs only a look at the results. alarm.cuh has the operations.
struct Alarm {
  unsigned long long* word = nullptr;
};

// Whatever stores a number here that is not finite raises the alarm.
struct ResultRows : GlobalRows {
  Alarm alarm;
};

}  // namespace attentile::cuda
