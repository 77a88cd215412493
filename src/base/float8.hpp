// The 8-bit floats of a cache (e4m3fn): a sign, 4 bits of exponent and 3 of fraction. The largest
// is 448, there is no infinity, and the two codes whose low seven bits are all ones are NaN.
#pragma once

#include <cstdint>

#include "base/host_device.hpp"

namespace attentile {

enum class Float8 : uint8_t {};

// Rounds to nearest, ties to even, and saturates. NaN stays NaN.
ATTENTILE_HOST_DEVICE Float8 to_float8(float value) {
  uint32_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof bits);
  const uint32_t sign = bits >> 24 & 0x80U;
  bits &= 0x7fffffffU;
  if (bits > 0x7f800000U) return static_cast<Float8>(sign | 0x7fU);
  if (bits >= 121U << 23) {
    const uint32_t rounded = (bits - (120U << 23) + 0x7ffffU + (bits >> 20 & 1U)) >> 20;
    return static_cast<Float8>(sign | smaller(rounded, 0x7eU));
  }
  // Floats near 2^14 are spaced as the subnormals are, so the addition does the rounding.
  const float shifted = (sign != 0 ? -value : value) + 0x1p14F;
  __builtin_memcpy(&bits, &shifted, sizeof bits);
  return static_cast<Float8>(sign | (bits & 0xfU));
}

ATTENTILE_HOST_DEVICE float from_float8(Float8 stored) {
  const auto code = static_cast<uint32_t>(stored) & 0x7fU;
  const uint32_t bits = code == 0x7fU ? 0x7fc00000U : (code << 20) + (120U << 23);
  float size = 0;
  __builtin_memcpy(&size, &bits, sizeof size);
  if (code < 8) size = static_cast<float>(code) * 0x1p-9F;
  return static_cast<uint32_t>(stored) >= 0x80U ? -size : size;
}

}  // namespace attentile
