// Additions that the L2 cache carries out, on Hopper and later.
#pragma once

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

// One thread's additions to one address happen in the order of its program.
ATTENTILE_DEVICE void add_to_global(float4* target, float4 terms) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(terms.x),
               "f"(terms.y), "f"(terms.z), "f"(terms.w)
               : "memory");
}

}  // namespace attentile::cuda
