// Stands in for src/base/cuda/ptx/wgmma.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/arithmetic.cuh"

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

}  // namespace attentile::cuda
