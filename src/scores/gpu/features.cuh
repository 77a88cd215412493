// The features of q and k as scores are defined on them.
#pragma once

#include "base/cuda/ptx/halves.cuh"
#include "base/feature_map.hpp"

namespace attentile::cuda::scores_kernels {

ATTENTILE_DEVICE float mapped_feature(FeatureMap map, float x) {
  if (map == FeatureMap::elu_plus_one) return x < 0 ? expf(x) : x + 1;
  return map == FeatureMap::relu && x < 0 ? 0.0F : x;
}

// The halves of a split row hold an element this far below its magnitude to 20 bits.
inline constexpr float kFaintestFeature = 0x1p-19F;

// What they lose of fainter ones does not show in a score of at least this share of the product of
// its rows' magnitudes.
inline constexpr float kFaintestScore = 0x1p-12F;

}  // namespace attentile::cuda::scores_kernels
