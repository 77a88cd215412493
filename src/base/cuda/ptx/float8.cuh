// The conversion of float8 (e4m3fn) that cards have since compute capability 8.9.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

// Four numbers, as two pairs. It is exact, and NaN stays NaN. Split in PTX, the word's upper half
// needs no shift. tile/float8.cuh has the conversions for every card.
ATTENTILE_DEVICE uint2 float8_to_float16(uint32_t word) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(word));
  return pairs;
}

}  // namespace attentile::cuda
