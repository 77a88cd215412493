// Warps, lanes and shared addresses.
#pragma once

#include <cstdint>

#define ATTENTILE_DEVICE __device__ __forceinline__

namespace attentile::cuda {

inline constexpr int kWarpThreads = 32;
inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpThreads;
inline constexpr unsigned kWholeWarp = 0xffffffffU;

ATTENTILE_DEVICE int lane_index() { return threadIdx.x % kWarpThreads; }

// The shuffle shows the compiler that the whole warp agrees on a value, so that what is derived
// from it can live in uniform registers.
ATTENTILE_DEVICE int warp_uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

ATTENTILE_DEVICE int warp_index() { return warp_uniform(threadIdx.x / kWarpThreads); }

ATTENTILE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Keeps the compiler from computing addresses ahead of a loop and holding them in registers. The
// whole warp must call it.
template <typename Integer>
ATTENTILE_DEVICE Integer unhoisted(Integer value) {
  return __shfl_sync(kWholeWarp, value, lane_index());
}

}  // namespace attentile::cuda
