// Stands in for src/base/cuda/ptx/streaming_copy.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/async_copy.cuh"

namespace attentile::cuda {

struct StreamingCopy {
  explicit StreamingCopy(bool /*evict_first*/) {}

  void operator()(uint32_t target, const void* source, bool present) const {
    copy_vector(target, source, present);
  }
};

}  // namespace attentile::cuda
