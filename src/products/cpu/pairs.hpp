// bfloat16 at twice the rate of float32, on processors with AVX512-BF16. Two neighbouring terms
// share the place of one float, and one instruction adds both of their exact products to a sum.
// The instructions are spelled out because the AVX-512 build must also run without them.
#pragma once

#include <cstdint>

#include "base/cpu/simd/convert.hpp"

namespace attentile::cpu::ATTENTILE_ISA::products_kernels {

#if defined(__AVX512F__) && ATTENTILE_VECTOR_BYTES == 64
inline constexpr bool kMayHavePairs = true;
#else
inline constexpr bool kMayHavePairs = false;
#endif

// These are templates so that other builds never compile them.
template <typename V>
ATTENTILE_INLINE V add_pair_products(V left, V right, V sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
  return sum;
}

template <typename V>
ATTENTILE_INLINE void store_bfloat16(BFloat16* target, V value) {
  LanesOf<uint16_t, ScalarOf<V>> halves;
  asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(value));
  __builtin_memcpy(target, &halves, sizeof halves);
}

// The first or the second term of each pair, as a float.
template <typename V>
ATTENTILE_INLINE V half_of(V pairs, int64_t half) {
  return reinterpret<V>(half == 0 ? bits_of(pairs) << 16 : bits_of(pairs) >> 16 << 16);
}

// sums += one term of `left` times the same term of each pair in `right`.
template <typename Real>
void add_half_of_pair(Real left, const Real* right, int64_t half, int64_t count, Real* sums) {
  const Vector<Real> factor =
      half_of(reinterpret<Vector<Real>>(VectorBits<Real>{} + reinterpret<uint32_t>(left)), half);
  for (int64_t i = 0; i < count; i += kLanes<Real>) {
    store(sums + i, multiply_add(factor, half_of(load(right + i), half), load(sums + i)));
  }
}

// As all_finite.
template <typename Real>
bool all_pairs_finite(const Real* pairs, int64_t rows, int64_t columns, int64_t pitch) {
  VectorBits<Real> spoiled{};
  for (const Real* row = pairs; row < pairs + rows * pitch; row += pitch) {
    for (int64_t i = 0; i < columns; i += kLanes<Real>) {
      spoiled |= bits_of(add_pair_products(load(row + i), Vector<Real>{}, Vector<Real>{}));
    }
  }
  return sum_of_lanes(reinterpret<Vector<Real>>(spoiled)) == 0;
}

// The next two work in place, on floats that hold bfloat16 values.

// The terms lie along each run, and an odd number of them is followed by a zero.
template <typename Real>
void pair_along(Real* values, int64_t runs, int64_t terms, int64_t pitch) {
  for (Real* run = values; run < values + runs * pitch; run += pitch) {
    for (int64_t term = 0; term < terms; term += 2 * kLanes<Real>) {
      Vector<Real> pairs;
      asm("vcvtne2ps2bf16 %1, %2, %0"
          : "=v"(pairs)
          : "v"(load(run + term)), "v"(load(run + term + kLanes<Real>)));
      store(run + term / 2, pairs);
    }
  }
}

// Each run is one term.
template <typename Real>
void pair_across(Real* values, int64_t terms, int64_t count, int64_t pitch) {
  for (int64_t term = 0; term < terms; term += 2) {
    for (int64_t i = 0; i < count; i += kLanes<Real>) {
      VectorBits<Real> pairs = bits_of(load(values + term * pitch + i)) >> 16;
      if (term + 1 < terms) pairs |= bits_of(load(values + (term + 1) * pitch + i));
      store(values + term / 2 * pitch + i, reinterpret<Vector<Real>>(pairs));
    }
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA::products_kernels
