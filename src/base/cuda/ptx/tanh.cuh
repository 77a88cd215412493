// The hardware's hyperbolic tangent.
#pragma once

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

// PTX promises a relative error of at most 2^-11.
ATTENTILE_DEVICE float fast_tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace attentile::cuda
