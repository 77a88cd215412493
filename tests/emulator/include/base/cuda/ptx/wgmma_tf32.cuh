// Stands in for src/base/cuda/ptx/wgmma_tf32.cuh. Unlike the 16-bit products, it finishes at once.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "base/cuda/ptx/mma_tf32.cuh"
#include "base/cuda/ptx/wgmma.cuh"

namespace attentile::cuda {

inline void wgmma_tf32(float* d, const uint32_t* a, uint32_t b, bool accumulate) {
  if (!accumulate) std::fill_n(d, 32, 0.0F);
  for (int first = 0; first < 64; first += 8) {
    const uint32_t at = (b & 0x3fff) * 16 + (first + lane_index() / 4) * 128 + lane_index() % 4 * 4;
    uint32_t words[2];
    for (int i = 0; i < 2; ++i) {
      std::memcpy(words + i, emulator::shared_memory(emulator::swizzled(at + i * 16), 4, 4), 4);
    }
    multiply_add_tf32(d + first / 2, a, words);
  }
}

}  // namespace attentile::cuda
