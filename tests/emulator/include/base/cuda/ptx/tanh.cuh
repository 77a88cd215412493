// Stands in for src/base/cuda/ptx/tanh.cuh.
#pragma once

#include <cmath>

namespace attentile::cuda {

inline float fast_tanh(float x) { return tanhf(x); }

}  // namespace attentile::cuda
