// What happens to single rows on their way in and out: the L2 norm, and the decay's exponential.
#pragma once

#include "base/cpu/simd/math.hpp"
#include "base/cpu/simd/run.hpp"
#include "delta/problem.hpp"

namespace attentile::cpu::ATTENTILE_ISA::delta_kernels {

// In a tree, as a chain of additions would take longer than the rest of a row's work.
template <int kHalf = 0, typename V>
ATTENTILE_INLINE ScalarOf<V> total_of(V value) {
  using Real = ScalarOf<V>;
  constexpr int kGroup = kHalf == 0 ? kLanes<Real> / 2 : kHalf;
  V other = value;
  swap_groups<kGroup>(value, other, EachLane<Real>{});
  if constexpr (kGroup > 1) {
    return total_of<kGroup / 2>(value + other);
  } else {
    return value[0] + other[0];
  }
}

// All rows here are padded to whole vectors. One of these two has zeros there, and both are finite.
template <typename Real>
Real dot(const Real* x, const Real* y, int64_t count) {
  Vector<Real> sum{};
  for (int64_t at = 0; at < count; at += kLanes<Real>) {
    sum = multiply_add(load(x + at), load(y + at), sum);
  }
  return total_of(sum);
}

template <typename Real>
void clear_padding(Real* row, int64_t count) {
  for (int64_t at = count; at % kLanes<Real> != 0; ++at) row[at] = 0;
}

// Divides the row by its L2 norm, multiplies it by `scale`, and returns the norm's reciprocal.
template <typename Real>
double normalize_row(Real* row, int64_t count, double scale) {
  double shrunk = 1;
  double squares = dot(row, row, count) + DeltaProblem::kNormEpsilon;
  if (squares > kLargest<Real>) [[unlikely]] {
    shrunk = sizeof(Real) == 4 ? 0x1p-80 : 0x1p-600;
    scale_row(row, count, shrunk);
    squares = dot(row, row, count);
  }
  const double reciprocal = 1 / __builtin_sqrt(squares);
  scale_row(row, count, reciprocal * scale);
  return reciprocal * shrunk;
}

// Turns the gradient of a normalised row into that of `raw`, which it spoils.
template <typename Real>
void undo_norm(Real* raw, Real* gradient, int64_t count) {
  const auto reciprocal = static_cast<Real>(normalize_row(raw, count, 1));
  clear_padding(gradient, count);
  const Vector<Real> along = splat(-dot(raw, gradient, count));
  for (int64_t at = 0; at < count; at += kLanes<Real>) {
    store(gradient + at, multiply_add(along, load(raw + at), load(gradient + at)) * reciprocal);
  }
}

// exp(log_decay), with a negative zero for a reset.
//
// A factor near 1 keeps few bits of its distance from 1, and a constant decay would make the same
// error at every token. So each factor makes up for `error`, which the one before it has left.
template <typename V>
ATTENTILE_INLINE V decay_factor(V log_decay, V& error) {
  using Real = ScalarOf<V>;
  const auto is_slow = log_decay > Real{-0.25};
  const auto [power, fraction] = split_exponential(is_slow ? log_decay + error : log_decay);
  const V excess = exp2_slope(fraction) * fraction;
  const V factor = excess + Real{1};
  error = is_slow ? excess - (factor - Real{1}) : V{};
  return log_decay == -kInfinity<Real> ? -V{} : factor * power;
}

// Whether a row of decay factors has a reset, which is the only negative thing but for some NaNs.
template <typename V>
ATTENTILE_INLINE bool any_sign(V signs) {
  using Real = ScalarOf<V>;
  return total_of(sign_bits(signs) != 0 ? splat(Real{1}) : V{}) != 0;
}

}  // namespace attentile::cpu::ATTENTILE_ISA::delta_kernels
