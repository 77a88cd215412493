// For Hopper's loaders that gather rows with threads' copies, beside the copy engine's.
#pragma once

#include "base/cuda/ptx/async_copy.cuh"

namespace attentile::cuda {

// The current phase cannot end until all that this thread has asked for so far is there. Unlike
// arrive_after_copies(), it is not one of the barrier's arrivals.
ATTENTILE_DEVICE void extend_until_copied(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

// Whether Barrier::wait() would return at once. If so, it orders memory as that does.
ATTENTILE_DEVICE bool has_ended(const Barrier& barrier, uint32_t parity) {
  uint32_t ended;
  asm volatile(
      "{ .reg .pred done;"
      "  mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;"
      "  selp.u32 %0, 1, 0, done; }"
      : "=r"(ended)
      : "r"(barrier.address()), "r"(parity)
      : "memory");
  return ended != 0;
}

}  // namespace attentile::cuda
