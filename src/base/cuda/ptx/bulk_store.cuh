// The copy engine's store of plain bytes.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/bulk_copy.cuh"

namespace attentile::cuda {

// As store_box. Addresses and size are multiples of 16 bytes.
ATTENTILE_DEVICE void store_bytes(void* global, uint32_t shared, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
               "r"(shared), "r"(bytes)
               : "memory");
}

}  // namespace attentile::cuda
