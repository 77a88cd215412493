// Keeps an address in registers.
#pragma once

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

// For global memory. Otherwise the compiler works the address out again at each use, and puts that
// behind a branch, where loads and stores cannot overlap.
template <typename T>
ATTENTILE_DEVICE T* held(T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

}  // namespace attentile::cuda
