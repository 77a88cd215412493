// Stands in for src/base/cuda/ptx/mma.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/arithmetic.cuh"

namespace attentile::cuda {

template <typename Element>
void multiply_add(float* d, const uint32_t* a, const uint32_t* b) {
  emulator::warp_product(kEmulatedHalf<Element>, d, a, b);
}

}  // namespace attentile::cuda
