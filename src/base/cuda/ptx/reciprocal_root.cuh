// The hardware's reciprocal square root.
#pragma once

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

// Two units in the last place; an argument below 2^-126 counts as 0.
ATTENTILE_DEVICE float fast_reciprocal_root(float x) {
  float result;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace attentile::cuda
