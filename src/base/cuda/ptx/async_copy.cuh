// Copies from global to shared memory that pass no register, on every card since Ampere.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"
#include "base/cuda/ptx/cache.cuh"

namespace attentile::cuda {

// Copies 16 aligned bytes. If not `present`, it writes zeros and leaves the source unread.
ATTENTILE_DEVICE void copy_vector(uint32_t target, const void* source, bool present = true) {
  asm volatile(
      "{ .reg .pred absent;"
      "  setp.eq.u32 absent, %2, 0;"
      "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(target),
      "l"(source), "r"(static_cast<uint32_t>(present))
      : "memory");
}

// The same for 4 bytes.
ATTENTILE_DEVICE void copy_word(uint32_t target, const void* source, bool present = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source),
               "r"(present ? 4 : 0)
               : "memory");
}

// Closes the group of this thread's copies since the last call.
ATTENTILE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest groups. Other threads' copies need a barrier as well.
template <int kStillRunning = 0>
ATTENTILE_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillRunning) : "memory");
}

// Waits for every copy of this thread, in a closed group or not.
ATTENTILE_DEVICE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Reads the first 0 to 16 bytes of an aligned vector, and writes zeros in place of the rest.
ATTENTILE_DEVICE void copy_prefix(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

// copy_vector, with a say in how long the L2 cache keeps what is read.
//

// ptxas 13.0 makes an illegal instruction of such a copy if part of its target's address is the
// same across the warp. Passing the address through unhoisted() prevents that. Nothing says that
// this holds for other versions, so they get plain copies.
class StreamingCopy {
 public:
  ATTENTILE_DEVICE explicit StreamingCopy(bool evict_first) : policy_(evict_first) {}

  // As copy_vector.
  ATTENTILE_DEVICE void operator()(uint32_t target, const void* source, bool present) const {
#if __CUDACC_VER_MAJOR__ == 13 && __CUDACC_VER_MINOR__ == 0
    asm volatile(
        "{ .reg .pred absent;"
        "  setp.eq.u32 absent, %2, 0;"
        "  cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, absent, %3; }" ::"r"(
            target),
        "l"(source), "r"(static_cast<uint32_t>(present)), "l"(policy_.bits)
        : "memory");
#else
    copy_vector(target, source, present);
#endif
  }

 private:
  CachePolicy policy_;
};

// One of the barrier's arrivals, made once all that this thread has asked for so far is there.
ATTENTILE_DEVICE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

}  // namespace attentile::cuda
