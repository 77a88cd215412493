// Comparisons of vectors, as bit masks.
#pragma once

#include <cstdint>

#include "base/cpu/simd/vector.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// A bit for each lane in which a comparison held.
template <typename V>
ATTENTILE_INLINE uint32_t lane_bits(V held) {
  [[maybe_unused]] constexpr bool kSingle = sizeof(ScalarOf<V>) == 4;
#if defined(__AVX512DQ__) && ATTENTILE_VECTOR_BYTES == 64
  if constexpr (kSingle) return _mm512_movepi32_mask(reinterpret<__m512i>(held));
#elif defined(__AVX2__) && ATTENTILE_VECTOR_BYTES == 32
  if constexpr (kSingle) return _mm256_movemask_ps(reinterpret<__m256>(held));
#elif defined(__x86_64__) && ATTENTILE_VECTOR_BYTES == 16
  if constexpr (kSingle) return _mm_movemask_ps(reinterpret<__m128>(held));
#endif
  uint32_t bits = 0;
  ATTENTILE_UNROLL
  for (int lane = 0; lane < kLanes<ScalarOf<V>>; ++lane) bits |= uint32_t{held[lane] != 0} << lane;
  return bits;
}

// A bit for each lane that is above the cutoff. If either is NaN, it is.
template <typename V>
ATTENTILE_INLINE uint32_t lanes_above(V scores, V cutoff) {
  [[maybe_unused]] constexpr bool kSingle = sizeof(ScalarOf<V>) == 4;
#if defined(__AVX512F__) && ATTENTILE_VECTOR_BYTES == 64
  if constexpr (kSingle) return _mm512_cmp_ps_mask(scores, cutoff, _CMP_NLE_UQ);
#elif defined(__AVX2__) && ATTENTILE_VECTOR_BYTES == 32
  if constexpr (kSingle) return _mm256_movemask_ps(_mm256_cmp_ps(scores, cutoff, _CMP_NLE_UQ));
#elif defined(__x86_64__) && ATTENTILE_VECTOR_BYTES == 16
  if constexpr (kSingle) return _mm_movemask_ps(_mm_cmpnle_ps(scores, cutoff));
#endif
  const auto below = scores <= cutoff;
  uint32_t bits = 0;
  ATTENTILE_UNROLL
  for (int lane = 0; lane < kLanes<ScalarOf<V>>; ++lane) bits |= uint32_t{below[lane] == 0} << lane;
  return bits;
}

}  // namespace attentile::cpu::ATTENTILE_ISA
