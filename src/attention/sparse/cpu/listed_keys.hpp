// The keys that a block's lists name, lined up. The kernels go through their *positions* in the
// line as they go through the keys of a dense call.
#pragma once

#include <cstdint>

#include "attention/cpu/block.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// A bit for each row of a block and each of some keys, as [granule of rows][key].
struct RowBits {
  static_assert(kCpuRowGranule == 32);

  uint32_t* words = nullptr;
  int64_t pitch = 0;

  uint32_t* of_row(int64_t row) const { return words + row / kCpuRowGranule * pitch; }

  // For rows of one granule.
  static uint32_t bits_for(int64_t first_row, int64_t rows) {
    return ~0U >> (kCpuRowGranule - rows) << first_row % kCpuRowGranule;
  }
};

// The keys that merged lists name more than once. Each still has just one position.
struct Repeats {
  RowBits rows;      // by key, from first_key on
  uint32_t* counts;  // [row][key], where the bit is set
  int64_t first_key;
};

class ListedKeys {
 public:
  // Writes the line to listed_keys_of(worker). A row sees only keys from its begin to its end that
  // its mask keeps.
  void line_up(const Block& block, const int64_t* begins, const int64_t* ends, KeyShare share,
               int64_t worker);

  Span positions() const { return {0, count_}; }

  // Whether some row does not see some position. Only then may the functions below be called.
  bool hides_any() const { return seeing_.words != nullptr; }

  // The shortest range that holds the positions of a tile that a panel sees.
  template <typename Real>
  Span seen_by_panel(int64_t first_row, Span tile) const {
    const uint32_t rows = RowBits::bits_for(first_row, kPanelRows<Real>);
    const uint32_t* const seeing = seeing_.of_row(first_row);
    tile = tile.intersect(positions());
    while (!tile.empty() && (seeing[tile.begin] & rows) == 0) ++tile.begin;
    while (!tile.empty() && (seeing[tile.end - 1] & rows) == 0) --tile.end;
    return tile;
  }

  // Sets the hidden logits to -inf, whatever they were, and raises those of repeated keys.
  template <typename Real>
  void hide(Strip<Real> strip) const {
    const uint32_t rows = RowBits::bits_for(strip.first_row, kLanes<Real>);
    const uint32_t* const seeing = seeing_.of_row(strip.first_row);
    if (keys_ != nullptr) count_repeats(strip, rows);
    Span rest = strip.keys;
    while (!rest.empty() && (seeing[rest.begin] & rows) == rows) ++rest.begin;
    VectorBits<Real> lanes{};
    for (int64_t lane = 0; lane < kLanes<Real>; ++lane) lanes[lane] = 1U << lane;
    lanes <<= strip.first_row % kCpuRowGranule;
    strip.transform(rest, [=](int64_t position, Vector<Real> scores) {
      return (lanes & seeing[position]) == 0 ? splat(-kInfinity<Real>) : scores;
    });
  }

 private:
  template <typename Real>
  void count_repeats(Strip<Real> strip, uint32_t rows) const {
    const int64_t first_row = strip.first_row - strip.first_row % kCpuRowGranule;
    for (int64_t position = strip.keys.begin; position < strip.keys.end; ++position) {
      const int64_t key = keys_[position] - repeats_.first_key;
      for (uint32_t left = repeats_.rows.of_row(first_row)[key] & rows; left != 0;
           left &= left - 1) {
        const int64_t row = first_row + __builtin_ctz(left);
        strip.at(position)[row - strip.first_row] +=
            static_cast<Real>(__builtin_log(repeats_.counts[row * repeats_.rows.pitch + key]));
      }
    }
  }

  int64_t count_ = 0;
  RowBits seeing_;                 // by position
  const int64_t* keys_ = nullptr;  // null unless there are repeats
  Repeats repeats_{};
};

}  // namespace attentile::cpu::ATTENTILE_ISA
