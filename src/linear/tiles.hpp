// The sizes that linear attention's plans and kernels must agree on.
#pragma once

#include <cstdint>

#include "base/element_type.hpp"
#include "base/swizzle.hpp"

namespace attentile {

// The GPU multiplies bfloat16 only. An element is the exact sum of this many pieces of it, which
// have float32's range, so that nothing needs scaling and no float16 sum overflows.
constexpr int pieces_of(ElementType type) {
  if (type == ElementType::float32) return 3;
  return type == ElementType::float16 ? 2 : 1;
}

// How many panels of x a block holds. sm80 keeps within 99 KB of shared memory.
constexpr int most_sweep_panels(ElementType type, bool hopper) {
  return hopper || pieces_of(type) == 1 ? 2 : 1;
}

// A CPU worker holds all of x, and this many columns of u.
inline constexpr int64_t kCpuSweepColumns = 128;
inline constexpr int64_t kCpuRowAlignment = 16;

// Rows are an odd number of cache lines apart, so that a column meets every set of the cache.
ATTENTILE_HOST_DEVICE constexpr int64_t cpu_pitch(int64_t columns) {
  return round_up(columns, kCpuRowAlignment) | kCpuRowAlignment;
}

// The elements of scratch memory that are enough for any step of a CPU worker.
constexpr int64_t cpu_scratch_elements(int64_t features) {
  constexpr int64_t kTileRows = 8 * 64;
  return (cpu_pitch(features) + cpu_pitch(kCpuSweepColumns)) * kTileRows;
}

}  // namespace attentile
