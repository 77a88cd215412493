// Reports a thread's cp.async copies to a barrier, so that other threads can wait for them.
#pragma once

#include "base/cuda/ptx/async_copy.cuh"

namespace attentile::cuda {

// One of the barrier's arrivals, made once all that this thread has asked for so far is there.
ATTENTILE_DEVICE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

}  // namespace attentile::cuda
