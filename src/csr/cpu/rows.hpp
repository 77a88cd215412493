// What the CPU's CSR kernels share: single values of any type, and the split of rows among workers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cpu/simd/run.hpp"
#include "csr/cpu/kernels.hpp"
#include "csr/views.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

template <typename Real>
ATTENTILE_INLINE Real value_at(const csr::Array& values, int64_t index) {
  if (std::is_same_v<Real, double> || values.type == ElementType::float32) {
    return values.at<Real>(index);
  }
  const uint16_t bits = values.at<uint16_t>(index);
  if (values.type == ElementType::bfloat16) return reinterpret<float>(uint32_t{bits} << 16);
  return from_float16(Halves{bits})[0];
}

template <typename Real>
ATTENTILE_INLINE void set_value(const csr::Array& values, int64_t index, Real value) {
  if (std::is_same_v<Real, double> || values.type == ElementType::float32) {
    values.at<Real>(index) = value;
    return;
  }
  const Vector<float> lanes = splat(static_cast<float>(value));
  const bool brain = values.type == ElementType::bfloat16;
  values.at<uint16_t>(index) = (brain ? to_bfloat16(lanes) : to_float16(lanes))[0];
}

// What lies past a matrix's last offset has a gradient of zero.
template <typename Real>
void zero_slack(const csr::Sparse& gradient) {
  for (int64_t entry = gradient.entries(); entry < gradient.capacity; ++entry) {
    set_value<Real>(gradient.values, entry, 0);
  }
}

// Calls body(worker, item, rows) for runs of each item's rows. The runs are short, and go to
// whichever worker is free, since a few rows may hold most of the entries.
template <typename Body>
void for_each_row_run(const CsrWorkers& workers, int64_t items, int64_t height, const Body& body) {
  const int64_t length = clamped<int64_t>(items * height / (16 * workers.count), 1, 32);
  const int64_t runs = ceil_div(height, length);
  for_each_item(workers.threads, workers.count, items * runs, [&](int64_t worker, int64_t task) {
    const int64_t first = task % runs * length;
    body(worker, task / runs, csr::Range{first, smaller(first + length, height)});
  });
}

// Calls visit(entry, place) for the entries in some rows of one item.
template <typename Visit>
ATTENTILE_INLINE void for_each_entry_in(const csr::Sparse& matrix, int64_t item, csr::Range rows,
                                        const Visit& visit) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const csr::Range entries = matrix.row(item * matrix.height + row);
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      visit(entry, csr::Place{csr::Place::State::stored, item, row, matrix.columns.integer(entry)});
    }
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
