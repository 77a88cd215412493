// Keeps arithmetic inside the loop that it is written in.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"

namespace attentile::cuda {

// The compiler moves whatever a loop does not change out of it, even from branches that rarely run,
// and keeps each result in a register. It cannot do that with what is derived from this.
ATTENTILE_DEVICE int unhoisted(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

ATTENTILE_DEVICE int64_t unhoisted(int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

}  // namespace attentile::cuda
