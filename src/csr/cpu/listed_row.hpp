// The accumulator of a row of CSR x CSR that has few products.
//
// Loops over rows of a few entries cost a mispredicted branch each, which is more than their work.
// So the rows of y are copied end to end in whole vectors, and all that follows is flat loops
// without a branch on the data.
#pragma once

#include <cstdint>

#include "base/cpu/simd/vector.hpp"
#include "csr/cpu/accumulators.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

template <typename Real>
class ListedRow {
 public:
  // A key is a column above the product's number, and must be a positive int32.
  static constexpr int kNumberBits = 8;
  static constexpr int64_t kMostProducts = smaller<int64_t>(32 * kLanes<float>, 1 << kNumberBits);
  static constexpr int64_t kMostColumns = int64_t{1} << (31 - kNumberBits);

  int64_t products() const { return count_; }

  // Adds one row of a matrix whose arrays have `stored` elements.
  template <bool kValues>
  ATTENTILE_INLINE void append(const int32_t* columns, const Real* values, csr::Range row,
                               int64_t stored, Real factor) {
    int64_t entry = row.begin;
    int64_t target = count_;
    count_ += row.size();
    if (row.end + kChunk > stored) [[unlikely]] {
      for (; entry < row.end; ++entry, ++target) {
        keys_[target] = columns[entry];
        if constexpr (kValues) values_[target] = factor * values[entry];
      }
      return;
    }
    do {
      ATTENTILE_UNROLL
      for (int64_t lane = 0; lane < kChunk; lane += kWidth) {
        store_keys(keys_ + target + lane, load_as<Keys>(columns + entry + lane));
      }
      ATTENTILE_UNROLL
      for (int64_t lane = 0; kValues && lane < kChunk; lane += kLanes<Real>) {
        store(values_ + target + lane, load(values + entry + lane) * factor);
      }
      entry += kChunk;
      target += kChunk;
    } while (entry < row.end);
  }

  // Borrows a dense row's marks, and leaves them clear.
  ATTENTILE_INLINE int64_t count(Mark* marks) const {
    int64_t found = 0;
    for (int64_t index = 0; index < count_; ++index) {
      // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.ArraySubscript): stored as vectors
      found += marks[keys_[index]] == Mark::clear ? 1 : 0;
      marks[keys_[index]] = Mark::set;
    }
    for (int64_t index = 0; index < count_; ++index) marks[keys_[index]] = Mark::clear;
    return found;
  }

  ATTENTILE_INLINE int64_t collect(int32_t* columns, Real* values) {
    int32_t sorted[kMostProducts];
    sort_into(sorted);
    int64_t last = -1;
    int32_t previous = -1;
    Real sum = 0;
    for (int64_t index = 0; index < count_; ++index) {
      const int32_t column = sorted[index] >> kNumberBits;
      const Real value = values_[sorted[index] & ((1 << kNumberBits) - 1)];
      sum = column == previous ? sum + value : value;
      last += column == previous ? 0 : 1;
      columns[last] = previous = column;
      values[last] = sum;
    }
    return last + 1;
  }

 private:
  using Keys = LanesOf<int32_t, float>;
  static constexpr int64_t kChunk = 16;
  static constexpr int64_t kGroup = 2 * kChunk;  // the keys whose places are found together
  static constexpr int64_t kRound = 8;           // loops that are rounded up mispredict less
  static constexpr int64_t kWidth = kLanes<float>;

  // Keys differ, so each one's place is the number of smaller ones. Padding is larger than all.
  ATTENTILE_INLINE void sort_into(int32_t* sorted) {
    const auto count = static_cast<int32_t>(count_);
    Keys numbers;
    ATTENTILE_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) numbers[lane] = lane;
    for (int64_t first = 0; first < count_; first += kGroup) {
      ATTENTILE_UNROLL
      for (int part = 0; part < kGroup / kWidth; ++part) {
        const int64_t lane = first + part * kWidth;
        const Keys keys = load_as<Keys>(keys_ + lane) << kNumberBits | numbers;
        store_keys(keys_ + lane, numbers < count ? keys : INT32_MAX);
        numbers += static_cast<int32_t>(kWidth);
      }
    }
    alignas(64) int32_t places[kMostProducts];
    for (int64_t first = 0; first < count_; first += kGroup) {
      Keys own[kGroup / kWidth];
      Keys smaller_keys[kGroup / kWidth];
      ATTENTILE_UNROLL
      for (int part = 0; part < kGroup / kWidth; ++part) {
        own[part] = load_as<Keys>(keys_ + first + part * kWidth);
        smaller_keys[part] = Keys{};
      }
      for (int64_t base = 0; base < count_; base += kRound) {
        ATTENTILE_UNROLL
        for (int other = 0; other < kRound; ++other) {
          ATTENTILE_UNROLL
          for (int part = 0; part < kGroup / kWidth; ++part) {
            smaller_keys[part] = add_where(smaller_keys[part], own[part], keys_[base + other]);
          }
        }
      }
      ATTENTILE_UNROLL
      for (int part = 0; part < kGroup / kWidth; ++part) {
        store_keys(places + first + part * kWidth, smaller_keys[part]);
      }
    }
    for (int64_t base = 0; base < count_; base += kRound) {
      ATTENTILE_UNROLL
      for (int index = 0; index < kRound; ++index)
        sorted[places[base + index]] = keys_[base + index];
    }
  }

  // Adds one in the lanes whose own key is above the other.
  ATTENTILE_INLINE static Keys add_where(Keys counts, Keys own, int32_t other) {
    if constexpr (kWidth == 16) return own > other ? counts + 1 : counts;  // a masked addition
    return counts - (own > other);
  }

  ATTENTILE_INLINE static void store_keys(int32_t* target, Keys keys) {
    *static_cast<VectorType<int32_t, kWidth>::Unaligned*>(static_cast<void*>(target)) = keys;
  }

  int64_t count_ = 0;
  alignas(64) int32_t keys_[kMostProducts + kGroup];
  alignas(64) Real values_[kMostProducts + kChunk];
};

}  // namespace attentile::cpu::ATTENTILE_ISA
