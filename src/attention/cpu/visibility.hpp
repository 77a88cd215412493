// Which keys the rows of a block see.
#pragma once

#include <cstdint>
#include <cstring>

#include "attention/cpu/block.hpp"
#include "attention/sparse/cpu/listed_keys.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// `keys` without the elements at either end whose bits are `hiding`.
template <typename Bits>
Span trim(Run run, Span keys, Bits hiding) {
  constexpr int64_t kPerWord = 8 / sizeof(Bits);
  const uint64_t hiding_word = ~uint64_t{0} / static_cast<Bits>(~Bits{0}) * hiding;
  const Bits* const elements = run.as<Bits>();
  if (run.stride == 1) {
    const auto word_hides = [&](int64_t key) {
      return keys.size() >= kPerWord && load_as<uint64_t>(elements + key) == hiding_word;
    };
    while (word_hides(keys.begin)) keys.begin += kPerWord;
    while (word_hides(keys.end - kPerWord)) keys.end -= kPerWord;
  }
  const auto hides = [&](int64_t key) {
    return !keys.empty() && load_as<Bits>(elements + key * run.stride) == hiding;
  };
  while (hides(keys.begin)) ++keys.begin;
  while (hides(keys.end - 1)) --keys.end;
  return keys;
}

inline Span trim_mask(Run mask, Span keys) { return trim<uint8_t>(mask, keys, 0); }

inline Span trim_bias(Run bias, Span keys) {
  return with_bits(bias.type, [&]<typename Bits>(Bits infinity) {
    constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
    return trim<Bits>(bias, keys, kSign | infinity);
  });
}

inline bool hides_any(Run mask, Span keys) {
  if (keys.empty()) return false;
  const auto* const first = mask.from(keys.begin).as<uint8_t>();
  if (mask.stride == 1) return std::memchr(first, 0, static_cast<size_t>(keys.size())) != nullptr;
  for (int64_t key = 0; key < keys.size(); ++key) {
    if (first[key * mask.stride] == 0) return true;
  }
  return false;
}

// The band, the key ranges and the hidden ends of a mask or a bias leave each row one run of keys.
// For causal, padding and document masks that is all, and the mask is not read again.
template <typename Real>
class Visibility {
 public:
  // Only the share's keys will be asked about. Listed ones are lined up in the worker's scratch.
  Visibility(const Block& block, KeyShare share, int64_t worker)
      : block_(block), mask_(ATTENTILE_OPERAND(block.call(), mask, block.item())) {
    const AttentionCall& call = block.call();
    const TensorRows ranges = ATTENTILE_OPERAND(call, key_ranges, block.item());
    const TensorRows bias = ATTENTILE_OPERAND(call, bias, block.item());
    const int64_t offset = query_offset_of(call, block.item());
    const int64_t key_count = key_count_of(call, block.item());
    for (int64_t row = 0; row < block.rows(); ++row) {
      Span keys = call.problem.band.keys_of(block.query(row) + offset, key_count);
      if (ranges.present()) {
        keys = keys.intersect({*block.row_of(ranges, row, 0).as<int32_t>(),
                               *block.row_of(ranges, row, 1).as<int32_t>()});
      }
      if (call.lists == nullptr) {
        keys = keys.intersect(share.window);
        if (mask_.present()) keys = trim_mask(block.row_of(mask_, row), keys);
        if (bias.present()) keys = trim_bias(block.row_of(bias, row), keys);
      }
      begins_[row] = keys.begin;
      ends_[row] = keys.end;
    }
    if (call.lists != nullptr) {
      listed_.line_up(block, begins_, ends_, share, worker);
      keys_ = listed_.positions();
      for (Panel& panel : panels_) panel = {.any = keys_, .all = keys_};
      return;
    }
    for (int64_t row = 0; row < block.rows(); row += kPanelRows<Real>) add_panel(row);
  }

  // The shortest range that holds every key that the block sees.
  Span keys() const { return keys_; }

  // The same for the panel that starts at `first_row`, among the keys of a tile.
  Span keys_of_panel(int64_t first_row, Span tile) const {
    if (listed_.hides_any()) return listed_.seen_by_panel<Real>(first_row, tile);
    const Panel& panel = panels_[first_row / kPanelRows<Real>];
    const Span keys = panel.any.intersect(tile);
    if (!panel.holes || keys.empty()) return keys;
    Span seen;
    for (int64_t row = first_row; row < end_of(first_row, kPanelRows<Real>); ++row) {
      seen =
          seen.bounding_range(trim_mask(block_.row_of(mask_, row), keys_of(row).intersect(keys)));
      if (seen.size() == keys.size()) break;
    }
    return seen;
  }

  // The same for the whole block.
  Span keys_among(Span tile) const {
    Span seen;
    for (int64_t row = 0; row < block_.rows(); row += kPanelRows<Real>) {
      seen = seen.bounding_range(keys_of_panel(row, tile));
    }
    return seen;
  }

  bool sees_any(Span tile) const {
    for (int64_t row = 0; row < block_.rows(); row += kPanelRows<Real>) {
      if (!keys_of_panel(row, tile).empty()) return true;
    }
    return false;
  }

  // Sets the hidden scores to -inf, whatever they were.
  void hide(Strip<Real> strip) const {
    if (listed_.hides_any()) return listed_.hide(strip);
    const Panel& panel = panels_[strip.first_row / kPanelRows<Real>];
    const Span inner = panel.all.intersect(strip.keys);
    if (inner.size() < strip.keys.size()) hide_outside_runs(strip, inner);
    if (panel.holes) hide_holes(strip);
  }

 private:
  struct Panel {
    Span any;  // the bounding range of the rows' runs
    Span all;  // their intersection
    bool holes = false;
  };

  Span keys_of(int64_t row) const { return {begins_[row], ends_[row]}; }

  int64_t end_of(int64_t first_row, int64_t rows) const {
    return smaller(first_row + rows, block_.rows());
  }

  void add_panel(int64_t first_row) {
    // As plain numbers, of which the compiler makes much faster code than of ranges.
    int64_t any_begin = INT64_MAX;
    int64_t any_end = 0;
    int64_t all_begin = 0;
    int64_t all_end = INT64_MAX;
    const int64_t end_row = end_of(first_row, kPanelRows<Real>);
    for (int64_t row = first_row; row < end_row; ++row) {
      all_begin = larger(all_begin, begins_[row]);
      all_end = smaller(all_end, ends_[row]);
      if (ends_[row] <= begins_[row]) continue;
      any_begin = smaller(any_begin, begins_[row]);
      any_end = larger(any_end, ends_[row]);
    }
    Panel& panel = panels_[first_row / kPanelRows<Real>];
    panel = {.any = {smaller(any_begin, any_end), any_end}, .all = {all_begin, all_end}};
    for (int64_t row = first_row; mask_.present() && !panel.holes && row < end_row; ++row) {
      panel.holes = hides_any(block_.row_of(mask_, row), keys_of(row));
    }
    keys_ = keys_.bounding_range(panel.any);
  }

  void hide_outside_runs(Strip<Real> strip, Span inner) const {
    // Counted from the strip's first key, so small enough to be exact.
    const auto relative = [&](int64_t key) {
      return static_cast<Real>(clamped<int64_t>(key - strip.keys.begin, 0, kCpuTileKeys));
    };
    Vector<Real> begins{};
    Vector<Real> ends{};
    for (int64_t row = strip.first_row; row < end_of(strip.first_row, kLanes<Real>); ++row) {
      begins[row - strip.first_row] = relative(begins_[row]);
      ends[row - strip.first_row] = relative(ends_[row]);
    }
    const auto clip = [&](int64_t key, Vector<Real> scores) {
      const Vector<Real> index = splat(static_cast<Real>(key - strip.keys.begin));
      const auto seen = (index >= begins) & (index < ends);
      return seen ? scores : splat(-kInfinity<Real>);
    };
    if (inner.empty()) return strip.transform(strip.keys, clip);
    strip.transform({strip.keys.begin, inner.begin}, clip);
    strip.transform({inner.end, strip.keys.end}, clip);
  }

  void hide_holes(Strip<Real> strip) const {
    bool holes = false;
    for (int64_t row = strip.first_row; row < end_of(strip.first_row, kLanes<Real>); ++row) {
      holes = holes || hides_any(block_.row_of(mask_, row), keys_of(row).intersect(strip.keys));
    }
    if (!holes) return;
    block_.for_each_column_of<Real, true>(
        mask_, strip.first_row, strip.keys, [=](int64_t key, Vector<Real> kept) {
          store(strip.at(key), kept == Real{0} ? splat(-kInfinity<Real>) : load(strip.at(key)));
        });
  }

  const Block& block_;
  TensorRows mask_;
  ListedKeys listed_;
  Span keys_;
  int64_t begins_[kCpuMaxBlockRows];
  int64_t ends_[kCpuMaxBlockRows];
  Panel panels_[kCpuMaxBlockRows / kPanelRows<Real>];
};

}  // namespace attentile::cpu::ATTENTILE_ISA
