// Stands in for src/base/cuda/ptx/wgmma.cuh.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "base/cuda/ptx/arithmetic.cuh"
#include "base/cuda/ptx/mma.cuh"

namespace attentile::cuda {

inline void wgmma_fence() {}

inline void wgmma_commit() { emulator::close_group(emulator::Queue::products); }

template <int kStillRunning>
void wgmma_wait() {
  emulator::finish_group_products(kStillRunning);
}

inline void pin(float&) {}
inline void pin(uint32_t&) {}

template <int N>
struct Wgmma {
  template <typename Element, bool kTransposeA, bool kTransposeB>
  static void from_shared(float* d, uint32_t a, uint32_t b, bool accumulate) {
    emulator::start_group_product(
        {kEmulatedHalf<Element>, N, d, nullptr, a, b, kTransposeA, kTransposeB, accumulate});
  }

  template <typename Element, bool kTransposeB>
  static void from_registers(float* d, const uint32_t* a, uint32_t b, bool accumulate) {
    emulator::start_group_product(
        {kEmulatedHalf<Element>, N, d, a, 0, b, false, kTransposeB, accumulate});
  }
};

// Unlike the 16-bit products, it finishes at once.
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
