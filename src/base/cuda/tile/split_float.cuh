// float32 on the tensor cores. A row is divided by a power of two near its largest magnitude, and
// each element is then kept as the sum of two float16 halves, which hold 22 bits between them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cuda/ptx/arithmetic.cuh"

namespace attentile::cuda {

template <typename Element>
inline constexpr bool kIsSplit = std::is_same_v<Element, float>;

template <typename Element>
inline constexpr int kPartsOf = kIsSplit<Element> ? 2 : 1;

// What the tensor cores take in place of an Element.
template <typename Element>
using PartOf = std::conditional_t<kIsSplit<Element>, Float16, Element>;

// An element is (high + low) * kSplitUnit * magnitude. Halves reach up to 2^15, so that elements
// far below their row's largest keep a low half.
inline constexpr float kSplitUnit = 0x1p-14F;

// The power of two at or below `largest`. It is finite and not 0, even for a row of garbage.
ATTENTILE_DEVICE float split_magnitude(float largest) {
  return __uint_as_float(__float_as_uint(fminf(fmaxf(largest, 0x1p-112F), 0x1p127F)) & 0x7f800000U);
}

// 1 / (kSplitUnit * magnitude), by negating the exponent.
ATTENTILE_DEVICE float split_gain(float magnitude) {
  return __uint_as_float(((2U * 127 + 14) << 23) - __float_as_uint(magnitude));
}

ATTENTILE_DEVICE void split_pair(float first, float second, uint32_t& high, uint32_t& low) {
  high = pack_pair<Float16>(first, second);
  const float2 rounded = __half22float2(reinterpret_cast<const __half2&>(high));
  low = pack_pair<Float16>(first - rounded.x, second - rounded.y);
}

// The other way is as two TF32 numbers. Those have float32's range, so they need no magnitudes, and
// no pass over a factor that is read only once. The number itself serves as the high part, since
// the tensor cores ignore its 13 lowest bits.
ATTENTILE_DEVICE uint32_t tf32_low_part(uint32_t word) {
  return __float_as_uint(__uint_as_float(word) - __uint_as_float(word & 0xffffe000U));
}

}  // namespace attentile::cuda
