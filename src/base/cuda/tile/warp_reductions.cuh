// Numbers and ranges combined over the lanes of a warp. Every lane gets the result.
#pragma once

#include <climits>

#include "base/cuda/ptx/threads.cuh"
#include "base/key_range.hpp"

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

// {0, 0} if all are empty.
ATTENTILE_DEVICE Range<int> warp_bounding_range(Range<int> own) {
  const Range<int> all{__reduce_min_sync(kWholeWarp, own.empty() ? INT_MAX : own.begin),
                       __reduce_max_sync(kWholeWarp, own.empty() ? 0 : own.end)};
  return all.empty() ? Range<int>{} : all;
}

ATTENTILE_DEVICE Range<int> warp_intersection(Range<int> own) {
  return {__reduce_max_sync(kWholeWarp, own.begin), __reduce_min_sync(kWholeWarp, own.end)};
}

}  // namespace attentile::cuda
