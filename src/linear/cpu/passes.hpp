// One row of each step of linear attention that only moves and adds numbers.
#pragma once

#include <cstdint>

#include "linear/cpu/rows.hpp"

namespace attentile::cpu::ATTENTILE_ISA::linear_kernels {

// `count` elements that lie side by side in each part, from `first` on, and along `row` elsewhere.
template <typename Real>
void scan_elements(const SegmentScan& scan, const HeadId& head_id, HeadView StateView::*member,
                   int64_t row, int64_t first, int64_t count) {
  constexpr int64_t kBlock = 64;
  const HeadView& initial = scan.initial.*member;
  const HeadView& final = scan.final.*member;
  const Real* const source = initial.find<const Real>(head_id);
  Real* const target = final.find<Real>(head_id);
  const auto* const decays = scan.segment_decay.find<const double>(head_id);
  for (int64_t start = 0; start < count; start += kBlock) {
    const int64_t size = smaller(count - start, kBlock);
    Real* const parts = scan.states.find<Real>(head_id) + first + start;
    const auto at = [&](const HeadView& view, int64_t i) {
      return row * view.layout.row + (start + i) * view.layout.column;
    };
    double state[kBlock];
    for (int64_t i = 0; i < size; ++i) state[i] = source != nullptr ? source[at(initial, i)] : 0;
    for (int64_t n = 0; n < scan.segments; ++n) {
      const int64_t segment = scan.reversed ? scan.segments - 1 - n : n;
      const double decay = decays != nullptr ? decays[segment] : 1;
      Real* const part = parts + segment * scan.states.part;
      for (int64_t i = 0; i < size; ++i) {
        const double next = faded(state[i], decay) + part[i];
        part[i] = static_cast<Real>(state[i]);
        state[i] = next;
      }
    }
    for (int64_t i = 0; i < size; ++i) {
      if (scan.total_only) parts[i] = static_cast<Real>(state[i]);
      if (target != nullptr) target[at(final, i)] = static_cast<Real>(state[i]);
    }
  }
}

template <typename Real>
void scan_row(const SegmentScan& scan, const HeadId& head_id, int64_t row) {
  const int64_t columns = scan.value_features;
  scan_elements<Real>(scan, head_id, &StateView::matrix, row, row * columns, columns);
  if (scan.tracks_sum) {
    scan_elements<Real>(scan, head_id, &StateView::sum, row, scan.key_features * columns + row, 1);
  }
}

// The CPU never slices x, so its sweeps have already divided by the denominators.
template <typename Real>
void sum_row(const PartSum& sum, const HeadId& head_id, int64_t row, Scratch<Real> scratch) {
  const Tile<Real> total = scratch.take(1, sum.columns);
  total.clear(1);
  const Real* const parts = reinterpret_cast<Real*>(sum.parts.data) + row * sum.parts.layout.row;
  if (sum.columns == 1) {  // a decay's gradient, which may have very many parts
    double precise = 0;
    sum.for_each_part(sum.parts, head_id, [&](int64_t offset) { precise += parts[offset]; });
    *total.data = static_cast<Real>(precise);
  } else {
    sum.for_each_part(sum.parts, head_id, [&](int64_t offset) {
      transform(total.data, sum.columns, [&](Vector<Real> value, int64_t column) {
        return value + load_some<Real>(parts + offset + column, 1, sum.columns - column);
      });
    });
  }
  write_run(total.data, sum.columns, Real{1}, rows_of(sum.target, head_id).at(row));
}

// Returns whether the denominator had overflowed. The factor is then NaN rather than 0, which marks
// the gradients that depend on it for a second attempt.
template <typename Real>
bool find_row_factors(const RowFactors& rows, const HeadId& head_id, int64_t row,
                      Scratch<Real> scratch) {
  const Tile<Real> pair = scratch.take(2, rows.columns);
  Vector<Real> product{};
  if (rows.columns > 0) {
    read_run(rows_of(rows.out, head_id).at(row), rows.columns, pair.row(0));
    read_run(rows_of(rows.grad_out, head_id).at(row), rows.columns, pair.row(1));
  }
  for (int64_t column = 0; column < rows.columns; column += kLanes<Real>) {
    product = multiply_add(load(pair.row(0) + column), load(pair.row(1) + column), product);
  }
  const Real denominator = *rows_of(rows.denominators, head_id).at(row).as<Real>();
  rows.extras.find<Real>(head_id)[row] = -sum_of_lanes(product);
  const bool overflowed = sizeof(Real) == 4 && __builtin_isinf(denominator) != 0;
  rows.factors.find<Real>(head_id)[row] =
      overflowed ? static_cast<Real>(__builtin_nan(""))
                 : quotient_or_zero(static_cast<Real>(rows.scale), denominator);
  return overflowed;
}

}  // namespace attentile::cpu::ATTENTILE_ISA::linear_kernels
