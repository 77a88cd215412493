// Stands in for src/base/cuda/ptx/opaque.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"

namespace attentile::cuda {

inline int opaque(int value) { return value; }

inline int64_t opaque(int64_t value) { return value; }

template <typename T>
T* held(T* address) {
  return address;
}

}  // namespace attentile::cuda
