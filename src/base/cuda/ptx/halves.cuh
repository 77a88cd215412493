// The 16-bit types, and constants.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

using Float16 = __half;
using BFloat16 = __nv_bfloat16;

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;
inline constexpr float kInfinity = INFINITY;

template <typename Element>
ATTENTILE_DEVICE float2 unpack_pair(uint32_t word) {
  if constexpr (std::is_same_v<Element, Float16>) {
    return __half22float2(reinterpret_cast<const __half2&>(word));
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000U)};
  }
}

}  // namespace attentile::cuda
