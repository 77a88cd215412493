// Scalar arithmetic that maps to single instructions.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cuda/ptx/halves.cuh"

namespace attentile::cuda {

// Two units in the last place; results below 2^-126 are 0.
ATTENTILE_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

ATTENTILE_DEVICE float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// PTX promises a relative error of at most 2^-11.
ATTENTILE_DEVICE float fast_tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Unlike fmaxf, NaN if either is.
ATTENTILE_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

template <typename Element>
ATTENTILE_DEVICE uint32_t pack_pair(float first, float second) {
  uint32_t word;
  if constexpr (std::is_same_v<Element, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
  return word;
}

// sums + 0 * word, for each Element of a word: NaN where that is not finite.
template <typename Element>
ATTENTILE_DEVICE uint32_t add_times_zero(uint32_t sums, uint32_t word) {
  if constexpr (std::is_same_v<Element, Float16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(sums) : "r"(word), "r"(0));
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(sums) : "r"(word), "r"(0));
  } else {
    sums = __float_as_uint(fmaf(__uint_as_float(word), 0, __uint_as_float(sums)));
  }
  return sums;
}

}  // namespace attentile::cuda
