// Stands in for src/base/cuda/ptx/reciprocal_root.cuh.
#pragma once

#include <cmath>

namespace attentile::cuda {

inline float fast_reciprocal_root(float x) { return 1 / std::sqrt(x); }

}  // namespace attentile::cuda
