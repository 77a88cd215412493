// Stands in for src/base/cuda/ptx/cache.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"

namespace attentile::cuda {

inline void prefetch_line(const void*, bool) {}

inline uint4 stream_vector(const void* address, bool present) {
  if (!present) return {};
  emulator::require_alignment(address, sizeof(uint4));
  return *static_cast<const uint4*>(address);
}

struct CachePolicy {
  explicit CachePolicy(bool /*evict_first*/) {}
};

}  // namespace attentile::cuda
