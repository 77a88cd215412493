// The feature maps and their slopes, on rows that are padded to whole vectors.
#pragma once

#include <cstdint>

#include "base/cpu/simd/math.hpp"
#include "base/feature_map.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

template <typename Real>
ATTENTILE_INLINE void apply_map(FeatureMap map, Real* values, int64_t count) {
  if (map == FeatureMap::none) return;
  const Vector<Real> zero{};
  for (int64_t i = 0; i < count; i += kLanes<Real>) {
    const Vector<Real> x = load(values + i);
    store(values + i, map == FeatureMap::relu ? at_least(x, zero)
                      : x < zero              ? exponential(x)
                                              : x + Real{1});
  }
}

// Multiplies gradients by the slope at `inputs` of a map that is not `none`.
template <typename Real>
ATTENTILE_INLINE void apply_slope(FeatureMap map, const Real* inputs, Real* gradients,
                                  int64_t count) {
  const Vector<Real> zero{};
  for (int64_t i = 0; i < count; i += kLanes<Real>) {
    const Vector<Real> x = load(inputs + i);
    const Vector<Real> value = load(gradients + i);
    store(gradients + i, map == FeatureMap::relu ? (x <= zero ? zero : value)
                                                 : (x < zero ? value * exponential(x) : value));
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
