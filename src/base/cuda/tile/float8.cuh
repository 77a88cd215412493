// Widens the float8 numbers of a cache for the tensor cores. That is exact, and NaN stays NaN.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cuda/ptx/arithmetic.cuh"
#include "base/cuda/ptx/float8.cuh"

namespace attentile::cuda {

// The four numbers of a word, as two words of Elements in the same order. Hopper takes two
// instructions for float16, and eight for bfloat16.
template <typename Element>
ATTENTILE_DEVICE uint2 widen_float8(uint32_t word) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    const uint2 halves = widen_float8<Float16>(word);
    const float2 low = unpack_pair<Float16>(halves.x);
    const float2 high = unpack_pair<Float16>(halves.y);
    return {pack_pair<BFloat16>(low.x, low.y), pack_pair<BFloat16>(high.x, high.y)};
  } else {
#if __CUDA_ARCH__ >= 890
    return float8_to_float16(word);
#else
    // With its exponent in the low four of float16's five bits, a number is 256 times too small,
    // even if it is subnormal. Only NaN carries into the fifth bit when 1 is added to it.
    const auto widen = [](uint32_t high_bytes) {
      const uint32_t sizes = high_bytes >> 1 & 0x3f803f80U;
      const uint32_t bits =
          (high_bytes & 0x80008000U) | sizes | ((sizes + 0x00800080U) & 0x40004000U);
      const __half2 pair = __hmul2(reinterpret_cast<const __half2&>(bits), __float2half2_rn(256));
      return uint32_t{reinterpret_cast<const uint32_t&>(pair)};
    };
    return {widen(__byte_perm(word, 0, 0x1404)), widen(__byte_perm(word, 0, 0x3424))};
#endif
  }
}

}  // namespace attentile::cuda
