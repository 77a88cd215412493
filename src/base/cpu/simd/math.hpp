// exp and tanh of vectors, accurate to a few roundings.
#pragma once

#include "base/cpu/simd/vector.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// e^x as power * 2^fraction, where power is a power of two or zero and |fraction| <= 1/2.
template <typename V>
struct SplitExponential {
  V power;
  V fraction;
};

template <typename V>
ATTENTILE_INLINE SplitExponential<V> split_exponential(V x) {
  using Real = ScalarOf<V>;
  constexpr bool kSingle = sizeof(Real) == 4;
  // Adding this rounds to an integer, and leaves that as a biased exponent in the lowest bits.
  const V rounder = splat(static_cast<Real>(kSingle ? 0x1.8p23 + 127 : 0x1.8p52 + 1023));
  const V log2_e = splat(static_cast<Real>(1.4426950408889634));
  // At the floor the biased exponent is 0, and so is the power.
  x = at_least(x, splat<Real>(kSingle ? -88 : -709));
  const V rounded = multiply_add(x, log2_e, rounder);
  return {reinterpret<V>(bits_of(rounded) << (kSingle ? 23 : 52)),
          multiply_add(x, log2_e, rounder - rounded)};
}

template <typename V, typename... Higher>
ATTENTILE_INLINE V polynomial([[maybe_unused]] V x, ScalarOf<V> constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return multiply_add(polynomial(x, higher...), x, splat(constant));
  }
}

// (2^x - 1) / x for |x| <= 1/2: a minimax fit for float, and the Taylor series for double.
template <typename V>
ATTENTILE_INLINE V exp2_slope(V x) {
  if constexpr (sizeof(ScalarOf<V>) == 4) {
    return polynomial(x, 0.693147182F, 0.240226492F, 0.0555035733F, 0.00961823761F, 0.00133907353F,
                      0.000154035122F);
  } else {
    return polynomial(x, 0.6931471805599453, 0.24022650695910072, 0.05550410866482158,
                      0.009618129107628477, 0.0013333558146428443, 0.0001540353039338161,
                      1.5252733804059841e-05, 1.321548679014431e-06, 1.01780860092397e-07,
                      7.054911620801123e-09, 4.4455382718708116e-10, 2.5678435993488206e-11,
                      1.3691488853904128e-12);
  }
}

// e^x for x up to 88. It is exactly 1 at 0, and 0 where it would be denormal; NaN stays NaN. The
// result is times `gain`, a power of two, which a loop folds into the constants.
template <typename V>
ATTENTILE_INLINE V exponential(V x, ScalarOf<V> gain = 1) {
  const auto [power, fraction] = split_exponential(x);
  if constexpr (sizeof(ScalarOf<V>) == 4) {
    // One term fewer than exp2_slope, which must also be accurate relative to a small result.
    return power * polynomial(fraction, gain, gain * 0.693147004F, gain * 0.240222424F,
                              gain * 0.0555073358F, gain * 0.00967151299F, gain * 0.00132647273F);
  } else {
    return power * multiply_add(exp2_slope(fraction), fraction * gain, splat(gain));
  }
}

// As `exponential`, in two thirds of the instructions with AVX-512. Near 0 it is off by 3e-6, which
// suits a result that will be rounded to 16 bits.
template <typename V>
ATTENTILE_INLINE V rough_exponential(V x, ScalarOf<V> gain = 1) {
#if defined(__AVX512DQ__) && ATTENTILE_VECTOR_BYTES == 64
  if constexpr (sizeof(ScalarOf<V>) == 4) {
    const V power = x * 1.44269502F;
    // What lies above the floor of the power, or 0 for an infinity. Scaling takes the floor itself.
    const V fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const V mantissa = polynomial(fraction, gain, gain * 0.693044841F, gain * 0.241280213F,
                                  gain * 0.0522424616F, gain * 0.0134266922F);
    return _mm512_maskz_scalef_ps(0xffff, mantissa, power);
  }
#endif
  return exponential(x, gain);
}

template <typename V>
ATTENTILE_INLINE V hyperbolic_tangent(V x) {
  using Real = ScalarOf<V>;
  const auto [power, fraction] = split_exponential(absolute(x) * Real{-2});
  // e^(-2|x|) - 1, with nothing cancelled near 0.
  const V excess = multiply_add(power, exp2_slope(fraction) * fraction, power - Real{1});
  return reinterpret<V>(bits_of(absolute(excess / (excess + Real{2}))) | sign_bits(x));
}

}  // namespace attentile::cpu::ATTENTILE_ISA
