// A store under a predicate. Behind an `if`, the compiler would also branch around the arithmetic
// that leads to it.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

ATTENTILE_DEVICE void store_word(uint32_t* global, uint32_t word, bool present) {
  asm volatile(
      "{ .reg .pred present; setp.ne.b32 present, %2, 0;"
      "  @present st.global.u32 [%0], %1; }" ::"l"(global),
      "r"(word), "r"(int{present}));
}

}  // namespace attentile::cuda
