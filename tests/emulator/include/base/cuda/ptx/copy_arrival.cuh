// Stands in for src/base/cuda/ptx/copy_arrival.cuh. The copies end at once.
#pragma once

#include "base/cuda/ptx/async_copy.cuh"

namespace attentile::cuda {

inline void arrive_after_copies(Barrier& barrier) {
  wait_for_all_copies();
  barrier.arrive();
}

}  // namespace attentile::cuda
