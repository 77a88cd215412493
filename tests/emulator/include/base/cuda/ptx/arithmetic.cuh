// Stands in for src/base/cuda/ptx/arithmetic.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"
#include "base/cuda/ptx/halves.cuh"
#include "emulator/tensor_cores.hpp"

namespace attentile::cuda {

template <typename Element>
inline constexpr emulator::Half kEmulatedHalf =
    std::is_same_v<Element, Float16> ? emulator::Half::float16 : emulator::Half::bfloat16;

inline float flushed(float x) { return fabsf(x) < 0x1p-126F ? copysignf(0, x) : x; }

inline float fast_exp2(float x) { return flushed(exp2f(x)); }

inline float fast_reciprocal(float x) { return flushed(1 / flushed(x)); }

inline float fast_tanh(float x) { return tanhf(x); }

inline float max_or_nan(float a, float b) { return isnan(a) || isnan(b) ? NAN : fmaxf(a, b); }

template <typename Element>
uint32_t pack_pair(float first, float second) {
  const Element pair[] = {Element(first), Element(second)};
  return std::bit_cast<uint32_t>(pair);
}

template <typename Element>
uint32_t add_times_zero(uint32_t sums, uint32_t word) {
  if constexpr (std::is_same_v<Element, float>) {
    return __float_as_uint(fmaf(__uint_as_float(word), 0, __uint_as_float(sums)));
  } else {
    const float2 totals = unpack_pair<Element>(sums);
    const float2 terms = unpack_pair<Element>(word);
    return pack_pair<Element>(fmaf(terms.x, 0, totals.x), fmaf(terms.y, 0, totals.y));
  }
}

}  // namespace attentile::cuda
