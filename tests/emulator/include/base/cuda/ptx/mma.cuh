// Stands in for src/base/cuda/ptx/mma.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/arithmetic.cuh"
#include "emulator/machine.hpp"
#include "emulator/tensor_cores.hpp"

namespace attentile::cuda {

template <typename Element>
void multiply_add(float* d, const uint32_t* a, const uint32_t* b) {
  emulator::warp_product(kEmulatedHalf<Element>, d, a, b);
}

inline void multiply_add_tf32(float* d, const uint32_t* a, const uint32_t* b) {
  struct Operands {
    float* d;
    const uint32_t* a;
    const uint32_t* b;
  } own{d, a, b};
  const emulator::WarpStep step = [](void* const* lanes) {
    double left[16][8];
    double right[8][8];
    for (int lane = 0; lane < kWarpThreads; ++lane) {
      const auto& each = *static_cast<const Operands*>(lanes[lane]);
      for (int i = 0; i < 4; ++i) {
        left[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] =
            __builtin_bit_cast(float, each.a[i] & 0xffffe000U);
      }
      for (int i = 0; i < 2; ++i)
        right[lane / 4][lane % 4 + i * 4] = __builtin_bit_cast(float, each.b[i] & 0xffffe000U);
    }
    for (int i = 0; i < 4 * kWarpThreads; ++i) {
      const int lane = i / 4;
      float& value = static_cast<const Operands*>(lanes[lane])->d[i % 4];
      const double* const row = left[lane / 4 + i / 2 % 2 * 8];
      const double* const column = right[lane % 4 * 2 + i % 2];
      double sum = value;
      for (int k = 0; k < 8; ++k) sum += row[k] * column[k];
      value = emulator::truncated(sum);
    }
  };
  emulator::run_in_warp(kWholeWarp, step, &own);
}

}  // namespace attentile::cuda
