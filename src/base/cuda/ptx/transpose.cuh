// Transposes an 8 x 8 matrix of 16-bit elements in a warp's registers.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

// Lane i holds the columns 2 (i % 4) and the next of row i / 4, before and after.
ATTENTILE_DEVICE uint32_t transposed_word(uint32_t word) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(word));
  return result;
}

}  // namespace attentile::cuda
