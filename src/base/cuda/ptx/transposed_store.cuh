// The inverse of load_transposed_matrices, for Hopper and later.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

ATTENTILE_DEVICE void store_transposed_matrices(uint32_t row_address, const uint32_t* words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

}  // namespace attentile::cuda
