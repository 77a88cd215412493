// Ranges combined over the lanes of a warp.
#pragma once

#include <climits>

#include "base/cuda/ptx/barrier.cuh"
#include "base/key_range.hpp"

namespace attentile::cuda {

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
