// What happens to single rows on their way in and out: the L2 norm, and the decay's exponential.
#pragma once

#include "base/cpu/simd/math.hpp"
#include "base/cpu/simd/run.hpp"
#include "delta/cpu/recurrence.hpp"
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

// All rows here are padded to whole vectors. In a product, one of them has zeros there.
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

// Divides the rows by their L2 norms, and writes the norms' reciprocals in whole vectors.
template <typename Real>
void normalize_rows(Rows<Real> rows, int64_t count, int64_t features, Real* reciprocals) {
  for (int64_t first = 0; first < count; first += kLanes<Real>) {
    const int64_t last = smaller(first + kLanes<Real>, count) - 1;
    Vector<Real> sums[kLanes<Real>] = {};
    for (int64_t at = 0; at < features; at += kLanes<Real>) {
      ATTENTILE_UNROLL
      for (int lane = 0; lane < kLanes<Real>; ++lane) {
        const Vector<Real> x = load(rows[smaller(first + lane, last)] + at);
        sums[lane] = multiply_add(x, x, sums[lane]);
      }
    }
    store(reciprocals + first,
          sum_each<Real>(sums) + static_cast<Real>(DeltaProblem::kNormEpsilon));
  }
  for (int64_t row = 0; row < count; ++row) {
    Real squares = reciprocals[row];
    Real shrunk = 1;
    if (squares > kLargest<Real>) [[unlikely]] {
      shrunk = static_cast<Real>(sizeof(Real) == 4 ? 0x1p-80 : 0x1p-600);
      scale_row(rows[row], features, shrunk);
      squares = dot<Real>(rows[row], rows[row], features);
    }
    const double reciprocal = 1 / __builtin_sqrt(squares);
    scale_row(rows[row], features, reciprocal);
    reciprocals[row] = static_cast<Real>(reciprocal * shrunk);
  }
}

// Takes away the part of a gradient that lies along its row, which has been normalised.
template <typename Real>
void remove_along(const Real* row, Real* gradient, int64_t count) {
  const Vector<Real> along = splat(-dot<Real>(row, gradient, count));
  for (int64_t at = 0; at < count; at += kLanes<Real>) {
    store(gradient + at, multiply_add(along, load(row + at), load(gradient + at)));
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
