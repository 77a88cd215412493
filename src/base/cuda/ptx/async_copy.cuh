// Copies from global to shared memory that pass no register, on every card since Ampere.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/barrier.cuh"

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

}  // namespace attentile::cuda
