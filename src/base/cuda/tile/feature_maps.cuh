// The feature maps and their slopes.
#pragma once

#include "base/cuda/ptx/arithmetic.cuh"
#include "base/feature_map.hpp"

namespace attentile::cuda {

// Keeps a NaN.
ATTENTILE_DEVICE float elu_plus_one(float x) { return x < 0 ? fast_exp2(x * kLog2E) : x + 1; }

ATTENTILE_DEVICE float mapped(FeatureMap map, float x) {
  if (map == FeatureMap::relu) return max_or_nan(x, 0);
  return map == FeatureMap::elu_plus_one ? elu_plus_one(x) : x;
}

// The slopes are never NaN for a NaN input, which may be a key past its length.
ATTENTILE_DEVICE float times_relu_slope(float gradient, float x) { return x <= 0 ? 0 : gradient; }
ATTENTILE_DEVICE float times_elu_slope(float gradient, float x) {
  return gradient * fast_exp2(fminf(x, 0) * kLog2E);
}

// For a map that is not `none`.
ATTENTILE_DEVICE float times_slope(FeatureMap map, float gradient, float x) {
  return map == FeatureMap::relu ? times_relu_slope(gradient, x) : times_elu_slope(gradient, x);
}

}  // namespace attentile::cuda
