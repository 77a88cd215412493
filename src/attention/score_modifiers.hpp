// The formula and the derivative of each score modifier, for every family of kernels:
//
//   logit  = Softcap(scale * q.k) + Bias + Alibi, or -inf for a hidden key
//   weight = Dropout(softmax(the row's logits and its Sink))
//
// The scale has no type here, because kernels fold it into their products or their exponentials.
// A kernel fetches a modifier's operands in the way that suits its tiles, and calls these.
//
// A Number is a Real, or on the CPU a vector of them. Math gives the operations that C++ lacks for
// those: see DeviceMath in gpu/modifiers.cuh and VectorMath in cpu/modifiers.hpp.
#pragma once

#include <cstdint>

#include "attention/dropout.hpp"
#include "base/host_device.hpp"

namespace attentile::modifier {

template <typename Number>
struct Capped {
  Number logit;
  Number derivative;
};

// cap * tanh(logit / cap), whose derivative is 1 - tanh^2.
template <typename Real, typename Math>
struct Softcap {
  Real cap;  // 0: none
  Real inverse;

  ATTENTILE_HOST_DEVICE bool present() const { return cap != 0; }

  template <typename Number>
  ATTENTILE_HOST_DEVICE Capped<Number> apply(Number logit) const {
    // Below this tanh changes nothing, and a huge cap could make its argument underflow.
    constexpr auto kLinear = static_cast<Real>(sizeof(Real) == 4 ? 1e-4 : 1e-8);
    const Number ratio = logit * inverse;
    const Number tangent = Math::tanh(ratio);
    return {Math::abs(ratio) < kLinear ? logit : tangent * cap, derivative(tangent)};
  }

  // tanh(scale * product / cap) by a GPU's own instruction, whose relative error suits 16-bit
  // results. The logit is the cap times this, so a kernel can fold the cap into its exponential.
  ATTENTILE_HOST_DEVICE Real quick_tangent(Real product, Real scale) const {
    return Math::quick_tanh(product * (scale * inverse));
  }

  template <typename Number>
  static ATTENTILE_HOST_DEVICE Number derivative(Number tangent) {
    return Math::fma(-tangent, tangent, Number{} + Real{1});
  }

  ATTENTILE_HOST_DEVICE Capped<Real> apply_quickly(Real logit) const {
    const Real tangent = quick_tangent(logit, 1);
    return {tangent * cap, derivative(tangent)};
  }
};

// logit + term, whose derivative is 1 in both.
template <typename Number, typename Math>
struct Bias {
  Number term;

  // The sum is never fused with the product before it, so every kernel rounds a logit the same way.
  ATTENTILE_HOST_DEVICE Number apply(Number logit) const { return Math::add(logit, term); }

  // A term of -inf hides its key even if the logit is NaN.
  ATTENTILE_HOST_DEVICE Number apply_or_hide(Number logit) const {
    return term == -Math::infinity() ? term : apply(logit);
  }
};

// logit - slope * |distance|, where the distance is the query's position minus the key's. Its
// derivative in the logit is 1.
template <typename Number, typename Math>
struct Alibi {
  Number slope;

  ATTENTILE_HOST_DEVICE Number apply(Number logit, Number distance) const {
    return Math::fma(-slope, Math::abs(distance), logit);
  }

  static ATTENTILE_HOST_DEVICE Number slope_derivative(Number distance) {
    return -Math::abs(distance);
  }
};

// One more logit in the softmax's denominator, which has no value.
template <typename Real, typename Math>
struct Sink {
  Real logit;  // -inf: none

  struct Row {
    Real reference;
    Real sum;
    Real correction;  // for the weights of the row's keys
  };

  // `sum` is the total of exp(logit - reference) over the row's keys.
  ATTENTILE_HOST_DEVICE Row join(Real reference, Real sum) const {
    const Real largest = larger(reference, logit);
    const Real correction = Math::exp(reference - largest);
    return {largest, sum * correction + Math::exp(logit - largest), correction};
  }

  // Any logit's gradient is weight * (grad_out . value - delta).
  static ATTENTILE_HOST_DEVICE Real gradient(Real weight, Real delta) { return -weight * delta; }
};

// A weight whose random bits are below the threshold is dropped.
ATTENTILE_HOST_DEVICE uint32_t dropout_threshold(double probability) {
  return static_cast<uint32_t>(smaller(probability * 0x1p32, 0x1p32 - 1));
}

// What the other weights are multiplied by. At probability 1 nothing survives this either.
ATTENTILE_HOST_DEVICE double dropout_gain(double probability) {
  return probability < 1 ? 1 / (1 - probability) : 0;
}

// weight * (gain if it is kept, else 0). The weight's gradient is multiplied by the same.
template <typename Real, typename Math>
struct Dropout {
  uint32_t threshold;
  Real gain;  // 1 without dropout

  static ATTENTILE_HOST_DEVICE Dropout with_probability(double probability) {
    return {dropout_threshold(probability), static_cast<Real>(dropout_gain(probability))};
  }

  template <typename Word>
  ATTENTILE_HOST_DEVICE auto keeps(const DropoutRow<Word>& row, DropoutKey key) const {
    return row.bits(key) >= threshold;
  }

  template <typename Number, typename Kept>
  ATTENTILE_HOST_DEVICE Number apply(Number weight, Kept kept) const {
    return weight * Math::zero_unless(kept, gain);
  }
};

}  // namespace attentile::modifier
