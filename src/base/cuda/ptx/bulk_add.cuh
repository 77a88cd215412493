// The copy engine's additions, for pieces too small to make a group each.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/bulk_copy.cuh"

namespace attentile::cuda {

// As start_bulk_add, but it joins the group that the next commit_bulk_stores() closes.
ATTENTILE_DEVICE void add_bytes(void* global, const void* shared, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
      "r"(shared_address(shared)), "r"(bytes)
      : "memory");
}

}  // namespace attentile::cuda
