// Stands in for src/base/cuda/ptx/float8.cuh.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/arithmetic.cuh"
#include "base/float8.hpp"

namespace attentile::cuda {

inline uint2 float8_to_float16(uint32_t word) {
  const auto number = [&](int i) { return from_float8(static_cast<Float8>(word >> 8 * i & 0xff)); };
  return {pack_pair<Float16>(number(0), number(1)), pack_pair<Float16>(number(2), number(3))};
}

}  // namespace attentile::cuda
