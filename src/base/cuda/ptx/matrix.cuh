// Moves four 8 x 8 matrices of 16-bit elements between a warp's registers and shared memory. Lane
// i names row i % 8 of matrix i / 8.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"

namespace attentile::cuda {

ATTENTILE_DEVICE void load_matrices(uint32_t* words, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

// Transposes each of the four on the way.
ATTENTILE_DEVICE void load_transposed_matrices(uint32_t* words, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

// Hopper and later.
ATTENTILE_DEVICE void store_matrices(uint32_t row_address, const uint32_t* words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

// The inverse of load_transposed_matrices, for Hopper and later.

ATTENTILE_DEVICE void store_transposed_matrices(uint32_t row_address, const uint32_t* words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

}  // namespace attentile::cuda
