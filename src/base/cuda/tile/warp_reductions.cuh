// Numbers combined over the lanes of a warp. Every lane gets the result.
#pragma once

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

template <typename Number>
ATTENTILE_DEVICE Number warp_total(Number value) {
#pragma unroll
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

ATTENTILE_DEVICE float warp_maximum(float value) {
#pragma unroll
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

}  // namespace attentile::cuda
