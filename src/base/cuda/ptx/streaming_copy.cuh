// cp.async with a say in how long the L2 cache keeps what is read.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/async_copy.cuh"

namespace attentile::cuda {

// ptxas 13.0 makes an illegal instruction of such a copy if part of its target's address is the
// same across the warp. Passing the address through unhoisted() prevents that. Nothing says that
// this holds for other versions, so they get plain copies.
class StreamingCopy {
 public:
  ATTENTILE_DEVICE explicit StreamingCopy(bool evict_first) {
    if (evict_first) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy_));
    } else {
      asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(policy_));
    }
  }

  // As copy_vector.
  ATTENTILE_DEVICE void operator()(uint32_t target, const void* source, bool present) const {
#if __CUDACC_VER_MAJOR__ == 13 && __CUDACC_VER_MINOR__ == 0
    asm volatile(
        "{ .reg .pred absent;"
        "  setp.eq.u32 absent, %2, 0;"
        "  cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, absent, %3; }" ::"r"(
            target),
        "l"(source), "r"(static_cast<uint32_t>(present)), "l"(policy_)
        : "memory");
#else
    copy_vector(target, source, present);
#endif
  }

 private:
  uint64_t policy_;
};

}  // namespace attentile::cuda
