// Orders the copy engine's accesses to global memory against ordinary ones.
#pragma once

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

// Waits until this thread's bulk adds and stores have been made, and not only read.
ATTENTILE_DEVICE void wait_for_bulk_writes() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// Lets the copy engine see this thread's writes to global memory.
ATTENTILE_DEVICE void fence_global_writes() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace attentile::cuda
