// Stands in for src/base/cuda/ptx/box_hints.cuh.
#pragma once

#include "base/cuda/ptx/bulk_copy.cuh"

namespace attentile::cuda {

struct CachePolicy {
  explicit CachePolicy(bool /*evict_first*/) {}
};

inline void prefetch_tensor_map(const CUtensorMap&) {}

inline void copy_box(void* shared, const CUtensorMap& map, const BoxOrigin& origin, Barrier& done,
                     CachePolicy) {
  copy_box(shared, map, origin, done);
}

inline void store_box(const CUtensorMap& map, const BoxOrigin& origin, const void* shared,
                      CachePolicy) {
  store_box(map, origin, shared);
}

}  // namespace attentile::cuda
