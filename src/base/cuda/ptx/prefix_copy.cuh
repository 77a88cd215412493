// An asynchronous copy of the start of a vector. It joins the groups of async_copy.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"

namespace attentile::cuda {

// Reads the first 0 to 16 bytes of an aligned vector, and writes zeros in place of the rest.
ATTENTILE_DEVICE void copy_prefix(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

}  // namespace attentile::cuda
