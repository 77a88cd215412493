// Hides from the compiler where a value came from.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"

namespace attentile::cuda {

// The compiler moves whatever a loop does not change out of it, even from branches that rarely run,
// and keeps each result in a register. It cannot do that with what is derived from this.
// Unlike unhoisted(), it costs no instruction, but ptxas sees through it.
ATTENTILE_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

ATTENTILE_DEVICE int64_t opaque(int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

// Keeps a global address in registers. Otherwise the compiler works it out again at each use, and
// puts that behind a branch, where loads and stores cannot overlap.
template <typename T>
ATTENTILE_DEVICE T* held(T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

}  // namespace attentile::cuda
