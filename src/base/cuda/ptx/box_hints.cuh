// The copy engine's loads and stores with a say in how long the L2 cache keeps their lines.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "base/cuda/ptx/bulk_copy.cuh"

namespace attentile::cuda {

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

// Fetches a tensor map ahead of its first copy.
ATTENTILE_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

ATTENTILE_DEVICE void copy_box(void* shared, const CUtensorMap& map, const BoxOrigin& origin,
                               Barrier& done, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(origin.column), "r"(origin.row), "r"(origin.head), "r"(origin.item),
      "r"(done.address()), "l"(policy.bits)
      : "memory");
}

ATTENTILE_DEVICE void store_box(const CUtensorMap& map, const BoxOrigin& origin, const void* shared,
                                CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2, %3, %4}], [%5], %6;" ::"l"(&map),
      "r"(origin.column), "r"(origin.row), "r"(origin.head), "r"(origin.item),
      "r"(shared_address(shared)), "l"(policy.bits)
      : "memory");
}

}  // namespace attentile::cuda
