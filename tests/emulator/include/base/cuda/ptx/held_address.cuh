// Stands in for src/base/cuda/ptx/held_address.cuh.
#pragma once

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

template <typename T>
T* held(T* address) {
  return address;
}

}  // namespace attentile::cuda
