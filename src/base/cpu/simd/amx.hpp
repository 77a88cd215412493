// Intel's AMX: eight tile registers, here each of 16 rows of 64 bytes. The instructions are spelled
// out, so that they need no compiler flag, and so that the compiler knows that they touch memory.
#pragma once

#include <cstdint>

#include "base/cpu/simd/vector.hpp"

namespace attentile::cpu::ATTENTILE_ISA::amx {

inline constexpr int64_t kSide = 16;  // a tile's rows, and the 32-bit words in each

// A thread must call this before the others, and `release` before it returns to foreign code.
ATTENTILE_INLINE void configure() {
  struct alignas(64) Configuration {
    uint8_t palette[16] = {1};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide};
  };
  static constexpr Configuration kConfiguration;
  asm volatile("ldtilecfg %0" : : "m"(kConfiguration));
}

ATTENTILE_INLINE void release() { asm volatile("tilerelease"); }

template <int kTile>
ATTENTILE_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

// Pitches are in words.
template <int kTile>
ATTENTILE_INLINE void load(const void* source, int64_t pitch) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(source), "r"(pitch), "i"(kTile) : "memory");
}

template <int kTile>
ATTENTILE_INLINE void store(void* target, int64_t pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(target), "r"(pitch), "i"(kTile) : "memory");
}

// float32 sums += the product of two tiles of bfloat16 pairs.
template <int kSums, int kLeft, int kRight>
ATTENTILE_INLINE void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace attentile::cpu::ATTENTILE_ISA::amx
