// Where the keys of a tile add to the gradient of k or v. Listed keys may lie anywhere, and twice.
#pragma once

#include <cstdint>

#include "attention/cpu/operands.hpp"
#include "attention/sparse/cpu/key_slots.hpp"
#include "base/cpu/simd/product.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// As AddTo, for rows that each have their own address. It prefetches for the row kRowsAhead later.
template <typename Real>
struct AddToRows {
  const AddTo<Real>* rows;
  int64_t column = 0;

  AddToRows from_column(int64_t first) const { return {rows, column + first}; }
  AddTo<Real> row(int64_t index) const { return rows[index].at(0, column); }

  ATTENTILE_INLINE void operator()(int64_t index, int vector, Vector<Real> term) const {
    prefetch<1>(row(index + kRowsAhead).data + vector * kLanes<Real>);
    row(index)(0, vector, term);
  }
};

template <typename Real>
class TileSums {
 public:
  // `sums` has the rows that `slots` tells, or null data if the gradient is not wanted.
  TileSums(AddTo<Real> sums, int64_t features, const KeySlots& slots)
      : sums_(sums), features_(features), slots_(slots) {}

  bool wanted() const { return sums_.data != nullptr; }
  int64_t pitch() const { return sums_.pitch; }

  // Moves on to a tile. Its keys are positions among those `listed`, unless that is null.
  void locate(Span keys, const int64_t* listed) {
    if (!wanted()) return;
    AddTo<Real>* const rows = rows_ + keys.begin % kCpuTileKeys;
    for (int64_t index = 0; index < keys.size(); ++index) {
      const int64_t key = keys.begin + index;
      rows[index] = sums_.at(listed == nullptr ? key : slots_.row_of(listed[key]), 0);
      if (listed == nullptr) continue;
      for (int64_t at = 0; index < kRowsAhead && at < features_;
           at += kCacheLineBytes / sizeof(Real)) {
        prefetch<1>(rows[index].data + at);
      }
      if (sums_.errors != 0) count_term(rows[index]);
    }
    for (int64_t index = 0; index < kRowsAhead; ++index)
      rows[keys.size() + index] = rows[keys.size() - 1];
  }

  AddToRows<Real> from(int64_t key) const { return {rows_ + key % kCpuTileKeys}; }

 private:
  // Most keys are listed seldom. A row's errors are neither cleared nor kept until it needs them.
  void count_term(AddTo<Real>& row) const {
    constexpr auto kMost = static_cast<Real>(kCpuMaxPlainTerms);
    const Real terms = ++row.data[row.pitch - 1];
    if (terms == kMost) fill_zeros(row.data + row.errors, row.pitch);
    if (terms < kMost) row.errors = 0;
  }

  AddTo<Real> sums_;
  int64_t features_;
  const KeySlots& slots_;
  AddTo<Real> rows_[kCpuTileKeys + kRowsAhead];
};

}  // namespace attentile::cpu::ATTENTILE_ISA
