// The keys that a block's list names, lined up. The kernels go through their *positions* in the
// line as they go through the keys of a dense call.
#pragma once

#include <cstdint>

#include "attention/cpu/block.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

class ListedKeys {
 public:
  // Writes the line to listed_keys_of(worker). A row sees only keys from its begin to its end that
  // its mask keeps.
  void line_up(const Block& block, const int64_t* begins, const int64_t* ends, KeyShare share,
               int64_t worker);

  Span positions() const { return {0, count_}; }

  // Whether some row does not see some position. Only then may the functions below be called.
  bool hides_any() const { return seeing_ != nullptr; }

  // The shortest range that holds the positions of a tile that a panel sees.
  template <typename Real>
  Span seen_by_panel(int64_t first_row, Span tile) const {
    const uint32_t rows = bits_for(first_row, kPanelRows<Real>);
    const uint32_t* const seeing = words_of(first_row);
    tile = tile.intersect(positions());
    while (!tile.empty() && (seeing[tile.begin] & rows) == 0) ++tile.begin;
    while (!tile.empty() && (seeing[tile.end - 1] & rows) == 0) --tile.end;
    return tile;
  }

  // Sets the hidden scores to -inf, whatever they were.
  template <typename Real>
  void hide(Strip<Real> strip) const {
    const uint32_t rows = bits_for(strip.first_row, kLanes<Real>);
    const uint32_t* const seeing = words_of(strip.first_row);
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
  static_assert(kCpuRowGranule == 32);

  static uint32_t bits_for(int64_t first_row, int64_t rows) {
    return ~0U >> (kCpuRowGranule - rows) << first_row % kCpuRowGranule;
  }

  const uint32_t* words_of(int64_t row) const { return seeing_ + row / kCpuRowGranule * pitch_; }

  int64_t count_ = 0;
  uint32_t* seeing_ = nullptr;  // [granule of rows][position], with a bit for each row
  int64_t pitch_ = 0;
};

}  // namespace attentile::cpu::ATTENTILE_ISA
