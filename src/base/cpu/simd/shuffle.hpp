// Moving data between the lanes of several vectors.
#pragma once

#include <cstdint>
#include <utility>

#include "base/cpu/simd/vector.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// The named lanes of `a`, which the lanes of `b` follow. GCC 11 lacks __builtin_shufflevector.
template <int... kLane, typename V>
ATTENTILE_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLane...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kLane...});
#endif
}

// Swaps the odd groups of kGroup lanes in `a` with the even groups in `b`.
template <int kGroup, typename V, int... kLane>
ATTENTILE_INLINE void swap_groups(V& a, V& b, std::integer_sequence<int, kLane...> /*lanes*/) {
  constexpr int kOfB = sizeof...(kLane);
  const V even = shuffle<(kLane & kGroup ? kOfB + kLane - kGroup : kLane)...>(a, b);
  b = shuffle<(kLane & kGroup ? kOfB + kLane : kLane + kGroup)...>(a, b);
  a = even;
}

template <typename Real>
using EachLane = std::make_integer_sequence<int, kLanes<Real>>;

// Transposes the square whose rows are kLanes vectors.
template <typename Real, int kGroup = 1>
ATTENTILE_INLINE void transpose(Vector<Real>* rows) {
  ATTENTILE_UNROLL
  for (int row = 0; row < kLanes<Real>; ++row) {
    if ((row & kGroup) == 0) swap_groups<kGroup>(rows[row], rows[row + kGroup], EachLane<Real>{});
  }
  if constexpr (2 * kGroup < kLanes<Real>) transpose<Real, 2 * kGroup>(rows);
}

// Lane i of the result is the sum of the lanes of vectors[i], for kLanes vectors, which it spoils.
// Each sum is taken in the same order.
template <typename Real, int kGroup = 1>
ATTENTILE_INLINE Vector<Real> sum_each(Vector<Real>* vectors) {
  ATTENTILE_UNROLL
  for (int index = 0; index < kLanes<Real>; index += 2 * kGroup) {
    swap_groups<kGroup>(vectors[index], vectors[index + kGroup], EachLane<Real>{});
    vectors[index] += vectors[index + kGroup];
  }
  if constexpr (2 * kGroup < kLanes<Real>) {
    return sum_each<Real, 2 * kGroup>(vectors);
  } else {
    return vectors[0];
  }
}

// sums[row] = the sum of the magnitudes in row_at(row), which is padded to whole vectors with
// zeros. `sums` is written in whole vectors.
template <typename Real, typename RowAt>
void sum_magnitudes(int64_t rows, int64_t columns, Real* sums, const RowAt& row_at) {
  for (int64_t first = 0; first < rows; first += kLanes<Real>) {
    const Real* sources[kLanes<Real>];
    for (int64_t lane = 0; lane < kLanes<Real>; ++lane) {
      sources[lane] = row_at(smaller(first + lane, rows - 1));
    }
    Vector<Real> totals[kLanes<Real>] = {};
    for (int64_t column = 0; column < columns; column += kLanes<Real>) {
      ATTENTILE_UNROLL
      for (int lane = 0; lane < kLanes<Real>; ++lane) {
        totals[lane] += absolute(load(sources[lane] + column));
      }
    }
    store(sums + first, sum_each<Real>(totals));
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
