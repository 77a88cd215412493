// Barriers, fences and warp roles.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

// threadIdx.x, read anew. What rare paths derive from it is then not hoisted out of the main loop,
// where it would take up registers.
ATTENTILE_DEVICE unsigned fresh_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// True in exactly one lane of a converged warp.
ATTENTILE_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile(
      "{ .reg .pred chosen;"
      "  elect.sync _|chosen, 0xffffffff;"
      "  selp.u32 %0, 1, 0, chosen; }"
      : "=r"(elected));
  return elected != 0;
}

// An mbarrier. A phase ends when its arrivals, and the bytes that they announced, are all in.
class Barrier {
 public:
  ATTENTILE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  ATTENTILE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  ATTENTILE_DEVICE void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the latest phase of this parity. Before the first phase, odd has ended.
  ATTENTILE_DEVICE void wait(uint32_t parity) {
#ifdef ATTENTILE_TRAP_DEADLOCKS
    constexpr long long kPatience = 4'000'000'000;  // cycles: about two seconds
    for (const long long start = clock64(); !try_wait(parity);) {
      if (clock64() - start > kPatience) __trap();
    }
#else
    while (!try_wait(parity)) {
    }
#endif
  }

  ATTENTILE_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  ATTENTILE_DEVICE bool try_wait(uint32_t parity) {
    uint32_t ended;
    asm volatile(
        "{ .reg .pred done;"
        "  mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;"
        "  selp.u32 %0, 1, 0, done; }"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  uint64_t state_;
};

// Barrier 0 belongs to __syncthreads.
ATTENTILE_DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

ATTENTILE_DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Lets the tensor cores and the copy engine see this thread's writes to shared memory.
ATTENTILE_DEVICE void fence_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int kRegisters>
ATTENTILE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
ATTENTILE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace attentile::cuda
