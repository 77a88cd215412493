// Arithmetic on a panel: up to 64 rows of the dense operand, a few vectors wide, in the L1 cache.
#pragma once

#include <cstdint>

#include "base/cpu/simd/product.hpp"
#include "base/cpu/simd/shuffle.hpp"
#include "vnm/product.hpp"

namespace attentile::cpu::ATTENTILE_ISA::vnm_kernels {

inline constexpr int kMostVectors = 8;

// A panel's rows are 1, 4 or 8 vectors long.
template <typename Real>
ATTENTILE_INLINE int64_t pitch_for(int64_t columns) {
  const int64_t vectors = ceil_div(columns, kLanes<Real>);
  return (vectors <= 1 ? 1 : vectors <= 4 ? 4 : kMostVectors) * kLanes<Real>;
}

// Calls run<vectors>().
template <typename Real, typename Run>
ATTENTILE_INLINE void with_vectors(int64_t pitch, const Run& run) {
  if (pitch == kMostVectors * kLanes<Real>) {
    run.template operator()<kMostVectors>();
  } else if (pitch == 4 * kLanes<Real>) {
    run.template operator()<4>();
  } else {
    run.template operator()<1>();
  }
}

// Where in a panel lie the rows that the 16 positions of a word name.
ATTENTILE_INLINE void decode(uint32_t word, int64_t first_row, int64_t pitch, uint32_t* offsets) {
  using Words = VectorType<uint32_t, 2 * vnm::kWordGroups>::Type;
  constexpr Words kIndex = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Words rows = (word >> kIndex * 2 & 3) + kIndex / 2 * 4 + static_cast<uint32_t>(first_row);
  const Words scaled = rows << __builtin_ctzll(static_cast<uint64_t>(pitch));
  __builtin_memcpy(offsets, &scaled, sizeof scaled);
}

// target += the sum of weights[i] times the row at offsets[i]. Short rows are summed in several
// parts, so that the multiply-adds do not wait for each other.
template <int kVectors, Gaps kGaps, typename Real>
ATTENTILE_INLINE void add_weighted_rows(const Real* panel, const uint32_t* offsets,
                                        const Real* weights, int64_t count, Real* target) {
  constexpr int kParts = smaller(kMostVectors / kVectors, 4);
  Vector<Real> sums[kParts][kVectors] = {};
  const auto add = [&](int part, int64_t index) __attribute__((always_inline)) {
    const Vector<Real> weight = splat(weights[index]);
    const Real* const row = panel + offsets[index];
    ATTENTILE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      sums[part][vector] =
          add_term<kGaps>(weight, load(row + vector * kLanes<Real>), sums[part][vector]);
    }
  };
  int64_t index = 0;
  for (; index + kParts <= count; index += kParts) {
    ATTENTILE_UNROLL
    for (int part = 0; part < kParts; ++part) add(part, index + part);
  }
  for (; index < count; ++index) add(0, index);
  ATTENTILE_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) {
    ATTENTILE_UNROLL
    for (int part = 1; part < kParts; ++part) sums[0][vector] += sums[part][vector];
    Real* const at = target + vector * kLanes<Real>;
    store(at, load(at) + sums[0][vector]);
  }
}

// target[i] += `line` . the row at offsets[i], for each value of a step.
template <int kVectors, Gaps kGaps, typename Real>
ATTENTILE_INLINE void add_dot_products(const Real* panel, const uint32_t* offsets, const Real* line,
                                       Real* target) {
  Vector<Real> left[kVectors];
  ATTENTILE_UNROLL
  for (int vector = 0; vector < kVectors; ++vector)
    left[vector] = load(line + vector * kLanes<Real>);
  for (int64_t first = 0; first < vnm::kStepValues; first += kLanes<Real>) {
    Vector<Real> sums[kLanes<Real>];
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      const Real* const row = panel + offsets[first + lane];
      Vector<Real> sum{};
      ATTENTILE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        sum = add_term<kGaps>(left[vector], load(row + vector * kLanes<Real>), sum);
      }
      sums[lane] = sum;
    }
    store(target + first, load(target + first) + sum_each<Real>(sums));
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA::vnm_kernels
