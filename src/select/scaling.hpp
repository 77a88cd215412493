// Only the order of a query's scores matters, and a positive factor does not change it. So the
// kernels never multiply by the scale. They give each head of a query the scale's sign and a power
// of two, and take that power out of the head's weight. This rounds nothing, and keeps the sums in
// range whatever the scale is.
#pragma once

#include "base/host_device.hpp"

namespace attentile::selection {

// For a head whose largest finite element has this exponent: the power of two that gives it the
// size that the scale would, but keeps it near enough to 1 that any key's product with it fits.
ATTENTILE_HOST_DEVICE int head_shift(int exponent, int scale_exponent) {
  return clamped(clamped(exponent + scale_exponent, -16, 16) - exponent, -126, 126);
}

// The shift of a head that has no finite element but zeros. Its weight stays as it is.
inline constexpr int kNoShift = -10000;

// The power of two for a head's weight, where `top` is the largest of a query's weights' exponents,
// each less its head's shift. The weights' magnitudes then add up to at most 1.
ATTENTILE_HOST_DEVICE int weight_shift(int shift, int top, int log2_heads) {
  return shift == kNoShift ? 0 : -shift - top - 1 - log2_heads;
}

}  // namespace attentile::selection
