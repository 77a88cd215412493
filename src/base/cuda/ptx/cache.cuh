// Loads and copies say here how they use the caches.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"

namespace attentile::cuda {

// Asks for the line that holds `address` to be brought into the L2 cache.
ATTENTILE_DEVICE void prefetch_line(const void* address, bool present) {
  asm volatile(
      "{ .reg .pred present; setp.ne.b32 present, %1, 0;"
      "  @present prefetch.global.L2 [%0]; }" ::"l"(address),
      "r"(int{present}));
}

// Reads 16 aligned bytes that will not be read again, or gives zeros if not `present`. It is
// no read-only load, because the assembler moves those across barriers and in front of fences.
ATTENTILE_DEVICE uint4 stream_vector(const void* address, bool present) {
  uint4 vector = {};
  asm volatile(
      "{ .reg .pred present; setp.ne.b32 present, %5, 0;"
      "  @present ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(vector.x), "+r"(vector.y), "+r"(vector.z), "+r"(vector.w)
      : "l"(address), "r"(int{present})
      : "memory");
  return vector;
}

struct CachePolicy {
  uint64_t bits;

  // Lines that are evicted first displace little else.
  ATTENTILE_DEVICE explicit CachePolicy(bool evict_first) {
    if (evict_first) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(bits));
    } else {
      asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(bits));
    }
  }
};

}  // namespace attentile::cuda
