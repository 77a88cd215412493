// The register-blocked matrix product that every CPU kernel is made of.
#pragma once

#include <cstdint>

#include "base/cpu/simd/convert.hpp"
#include "base/cpu/simd/vector.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// The sums held in registers: enough to hide the latency of a multiply-add, few enough not to
// spill.
#if ATTENTILE_VECTOR_BYTES == 64
inline constexpr int kProductRows = 8;
inline constexpr int kProductVectors = 2;
#elif ATTENTILE_VECTOR_BYTES == 32
inline constexpr int kProductRows = 6;
inline constexpr int kProductVectors = 2;
#elif defined(__aarch64__)
inline constexpr int kProductRows = 4;
inline constexpr int kProductVectors = 4;
#else
inline constexpr int kProductRows = 2;
inline constexpr int kProductVectors = 4;
#endif

// Read one element at a time, so it needs no packing and may as well be transposed.
template <typename Real>
struct LeftFactor {
  const Real* data;
  int64_t row_step;
  int64_t depth_step;
};

// Read in whole vectors. Another kind may prefetch at each step, and may have an add_packed_terms
// that takes the place of the multiply-add.
template <typename Stored>
struct RightFactor {
  const Stored* data;
  int64_t depth_step;

  RightFactor from_column(int64_t column) const { return {data + column, depth_step}; }

  template <int64_t kColumns>
  void prefetch_next() {}
};

// Which factor's negative zeros mark terms to leave out, whatever the other factor holds there.
// Leaving them out is slow, but gives the bits that a finite other factor would have.
enum class Gaps { none, left, right, both };

template <Gaps kGaps, typename V>
ATTENTILE_INLINE V add_term(V left, V right, V sum) {
  const V added = multiply_add(left, right, sum);
  if constexpr (kGaps == Gaps::none) {
    return added;
  } else if constexpr (kGaps == Gaps::both) {
    return bits_of(left) == bits_of(-V{}) ? sum : add_term<Gaps::right>(left, right, sum);
  } else {
    return bits_of(kGaps == Gaps::left ? left : right) == bits_of(-V{}) ? sum : added;
  }
}

// Calls finish(row, vector, sum) for kRows rows from `first_row` and kVectors vectors of columns.
template <int kRows, int kVectors, Gaps kGaps, typename Real, typename Right, typename Finish>
ATTENTILE_INLINE void multiply_in_registers(LeftFactor<Real> left, Right right, int64_t first_row,
                                            int64_t depth, const Finish& finish) {
  Vector<Real> sums[kRows][kVectors] = {};
  const Real* const rows = left.data + first_row * left.row_step;
  _Pragma("GCC unroll 2") for (int64_t step = 0; step < depth; ++step) {
    right.template prefetch_next<kVectors * kLanes<Real>>();
    Vector<Real> columns[kVectors];
    ATTENTILE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      columns[vector] =
          load_widened<Real>(right.data + step * right.depth_step + vector * kLanes<Real>);
    }
    ATTENTILE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vector<Real> element = splat(rows[row * left.row_step + step * left.depth_step]);
      ATTENTILE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        Vector<Real>& sum = sums[row][vector];
        if constexpr (requires { Right::add_packed_terms(sum, sum, sum); }) {
          sum = Right::add_packed_terms(element, columns[vector], sum);
        } else {
          sum = add_term<kGaps>(element, columns[vector], sum);
        }
      }
    }
  }
  ATTENTILE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    ATTENTILE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      finish(first_row + row, vector, sums[row][vector]);
    }
  }
}

template <int kRows, int kVectors, Gaps kGaps, typename Real, typename Right, typename Finish>
ATTENTILE_INLINE void multiply_rows_from(LeftFactor<Real> left, Right right, int64_t row,
                                         int64_t rows, int64_t depth, const Finish& finish) {
  for (; row + kRows <= rows; row += kRows) {
    multiply_in_registers<kRows, kVectors, kGaps>(left, right, row, depth, finish);
  }
  if constexpr (kRows > 1) {
    constexpr int kFewer = kRows > 4 ? 4 : kRows / 2;
    multiply_rows_from<kFewer, kVectors, kGaps>(left, right, row, rows, depth, finish);
  }
}

// [rows, depth] x [depth, kVectors vectors]. Each sum is taken in order of depth, so its bits do
// not depend on the shape. Not inlined, so that the loop has every register to itself.
template <Gaps kGaps = Gaps::none, int kVectors = kProductVectors, typename Real, typename Right,
          typename Finish>
[[gnu::noinline]] void multiply_panel(LeftFactor<Real> left, Right right, int64_t rows,
                                      int64_t depth, Finish finish) {
  constexpr int kRows = kGaps == Gaps::none && kVectors <= kProductVectors ? kProductRows : 2;
  multiply_rows_from<kRows, kVectors, kGaps>(left, right, 0, rows, depth, finish);
}

// A finish that adds to a matrix.
template <typename Real>
struct AddTo {
  Real* data;
  int64_t pitch;
  // Unless 0, how far from each sum its rounding error is kept, for Kahan's summation.
  int64_t errors = 0;

  AddTo at(int64_t row, int64_t column) const {
    return {data + row * pitch + column, pitch, errors};
  }

  ATTENTILE_INLINE void operator()(int64_t row, int vector, Vector<Real> term) const {
    Real* const target = data + row * pitch + vector * kLanes<Real>;
    const Vector<Real> before = load(target);
    if (errors != 0) [[unlikely]] {
      term -= load(target + errors);
      const Vector<Real> error = ((before + term) - before) - term;
      // An infinite sum has no error to make up for, and would turn into NaN.
      store(target + errors, is_finite(error) ? error : Vector<Real>{});
    }
    store(target, before + term);
  }
};

// target += [rows, depth] x [depth, columns], where both are padded to whole vectors.
template <Gaps kGaps, int kVectors = kProductVectors, typename Real, typename Right>
void add_product(LeftFactor<Real> left, Right right, int64_t rows, int64_t depth, int64_t columns,
                 AddTo<Real> target) {
  for (int64_t column = 0; column < columns;) {
    const Right slice = right.from_column(column);
    const AddTo<Real> finish = target.at(0, column);
    if (columns - column > (kVectors - 1) * kLanes<Real>) {
      multiply_panel<kGaps, kVectors>(left, slice, rows, depth, finish);
      column += kVectors * kLanes<Real>;
    } else {
      multiply_panel<kGaps, 1>(left, slice, rows, depth, finish);
      column += kLanes<Real>;
    }
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
