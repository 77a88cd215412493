// Numbers and ranges combined over the lanes of a warp. Every lane gets the result.
#pragma once

#include <climits>

#include "base/cuda/ptx/threads.cuh"
#include "base/key_range.hpp"

namespace attentile::cuda {

// Over each run of `lanes` neighbours, or those of them that are a multiple of `step` apart. Both
// are powers of two.
template <typename Number>
ATTENTILE_DEVICE Number warp_total(Number value, int lanes = kWarpThreads, int step = 1) {
  for (int bit = step; bit < lanes; bit *= 2) value += __shfl_xor_sync(kWholeWarp, value, bit);
  return value;
}

ATTENTILE_DEVICE float warp_maximum(float value, int lanes = kWarpThreads) {
  for (int bit = 1; bit < lanes; bit *= 2)
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, bit));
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

// Calls visit(lane), in the whole warp, for each lane that has `wanted` set.
template <typename Visit>
ATTENTILE_DEVICE void for_each_lane_with(bool wanted, Visit visit) {
#pragma unroll 1
  for (unsigned lanes = __ballot_sync(kWholeWarp, wanted); lanes != 0; lanes &= lanes - 1)
    visit(__ffs(lanes) - 1);
}

}  // namespace attentile::cuda
