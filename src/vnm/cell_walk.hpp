// Pruning, packing and unpacking. They only move bits, so both devices share them and agree.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "vnm/format.hpp"

namespace attentile::vnm {

// A walk visits each cell of a grid once for each item. The comments give what the grid indexes.
enum class CellWalkKind {
  sum_columns,     // block of rows, span of columns: dense -> other
  choose_columns,  // block of rows, group: other -> columns
  pack,            // row, word: dense and columns -> values and positions
  expand,          // row, group; on a GPU, row, column: sparse -> dense
  sample,          // row, value: dense -> values
  copy             // row, column: dense -> other
};

// A GPU thread sums one column, and a CPU thread this many.
inline constexpr int kCpuSumSpan = 32;

// The cells that are visited together.
inline constexpr int kWalkTileRows = 32;
inline constexpr int kWalkTileCells = 64;

struct CellWalk {
  CellWalkKind kind = CellWalkKind::copy;
  MatrixItems items;
  Operand sparse;
  MatrixBatch dense;
  MatrixBatch other;
  int64_t rows = 0;
  int64_t cells = 0;
  bool down_first = false;  // neighbouring rows, not cells, are neighbours in memory
  bool marks_gaps = false;  // on the CPU, expands what was dropped to -0, and nothing else

  ATTENTILE_HOST_DEVICE int64_t tiles_down() const {
    return ceil_div<int64_t>(rows, kWalkTileRows);
  }
  ATTENTILE_HOST_DEVICE int64_t tiles_across() const {
    return ceil_div<int64_t>(cells, kWalkTileCells);
  }
  ATTENTILE_HOST_DEVICE int64_t tiles() const {
    return items.count() * tiles_down() * tiles_across();
  }
};

// One tile of a walk. Bits is the unsigned integer as wide as an element.
template <typename Bits, bool kOnGpu>
class WalkTile {
 public:
  ATTENTILE_HOST_DEVICE WalkTile(const CellWalk& walk, int64_t tile)
      : first_row(tile / walk.tiles_across() % walk.tiles_down() * kWalkTileRows),
        first_cell(tile % walk.tiles_across() * kWalkTileCells),
        item_(tile / walk.tiles_across() / walk.tiles_down()),
        is_float16_(walk.dense.layout.type == ElementType::float16),
        dropped_(walk.marks_gaps ? static_cast<Bits>(~kNan) : 0),
        pattern_(walk.sparse, walk.items, item_),
        values_(walk.sparse.values.item<Bits>(walk.items, item_)),
        dense_(walk.dense.item<Bits>(walk.items, item_)),
        copy_(walk.other.item<Bits>(walk.items, item_)),
        sums_(walk.other.item<Sum>(walk.items, item_)) {}

  // `block` is row / v.
  template <CellWalkKind kKind>
  ATTENTILE_HOST_DEVICE void visit(int64_t row, int64_t block, int64_t cell) const {
    if constexpr (kKind == CellWalkKind::sum_columns) sum_columns(row, cell);
    if constexpr (kKind == CellWalkKind::choose_columns) choose_columns(row, cell);
    if constexpr (kKind == CellWalkKind::pack) pack(row, block, cell);
    if constexpr (kKind == CellWalkKind::expand) expand(row, block, cell);
    if constexpr (kKind == CellWalkKind::copy) copy_(row, cell) = dense_(row, cell);
    if constexpr (kKind == CellWalkKind::sample) {
      const int64_t column = pattern_.column_of_value(row, block, cell);
      values_(row, cell) = column < 0 ? kNan : dense_(row, column);
    }
  }

  // Writes the values of one of a word's groups, and returns its bits of that word.
  ATTENTILE_HOST_DEVICE uint32_t pack_group(int64_t row, int64_t block, int64_t word,
                                            int index) const {
    const int64_t group = word * kWordGroups + index;
    const int64_t has = pattern_.format.gathered - group * 4;
    if (has <= 0) return 0;
    const auto element = [&](int position) {
      return dense_(row, pattern_.columns(block, group * 4 + position));
    };
    Bits size[4];
    for (int i = 0; i < 4; ++i) size[i] = i < has ? element(i) & kNan : 0;
    // An element is kept if it beats two others.
    const auto beats = [&](int low, int high) { return int{size[low] >= size[high]}; };
    const int keeps0 = (beats(0, 1) + beats(0, 2) + beats(0, 3)) / 2;
    const int keeps1 = (1 - beats(0, 1) + beats(1, 2) + beats(1, 3)) / 2;
    const int keeps2 = (2 - beats(0, 2) - beats(1, 2) + beats(2, 3)) / 2;
    const int keeps3 = 2 - keeps0 - keeps1 - keeps2;
    const int first = (1 - keeps0) * (2 - keeps1);
    const int second = keeps1 + 2 * keeps2 + 3 * keeps3 - first;
    values_(row, group * 2) = element(first);
    if (has > 1) values_(row, group * 2 + 1) = element(second);
    return static_cast<uint32_t>(first | second << 2) << (4 * index);
  }

  ATTENTILE_HOST_DEVICE const SparsityPattern& pattern() const { return pattern_; }

  int64_t first_row;
  int64_t first_cell;

 private:
  using Sum = std::conditional_t<sizeof(Bits) == 8, double, float>;
  using SumBits = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;

  // Also the mask of a magnitude. Magnitudes order as their bits do, with NaN last.
  static constexpr Bits kNan = static_cast<Bits>(~Bits{0}) >> 1;

  template <typename To, typename From>
  static ATTENTILE_HOST_DEVICE To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
  }

  ATTENTILE_HOST_DEVICE Sum magnitude(Bits element) const {
    const SumBits bits = element & kNan;
    if constexpr (sizeof(Bits) > 2) {
      return same_bits<Sum>(bits);
    } else {
      if (!is_float16_) return same_bits<Sum>(bits << 16);
      const uint32_t bias = bits >= 0x7c00 ? 224 : 112;
      return bits < 0x400 ? static_cast<Sum>(bits) * 0x1p-24F
                          : same_bits<Sum>((bits << 13) + (bias << 23));
    }
  }

  ATTENTILE_HOST_DEVICE void sum_columns(int64_t block, int64_t cell) const {
    constexpr int kSpan = kOnGpu ? 1 : kCpuSumSpan;
    const Format& format = pattern_.format;
    const int64_t count = kOnGpu ? 1 : smaller<int64_t>(kSpan, format.width - cell * kSpan);
    const int64_t end = smaller((block + 1) * format.v, format.rows);
    Sum sums[kSpan] = {};
    for (int64_t row = block * format.v; row < end; ++row) {
      for (int i = 0; i < count; ++i) sums[i] += magnitude(dense_(row, cell * kSpan + i));
    }
    for (int i = 0; i < count; ++i) sums_(block, cell * kSpan + i) = sums[i];
  }

  ATTENTILE_HOST_DEVICE void choose_columns(int64_t block, int64_t group) const {
    const Format& format = pattern_.format;
    const int64_t first = group * format.m;
    const int64_t end = smaller(first + format.m, format.width);
    const auto rank = [&](int64_t column) {
      if (!format.gathers()) return SumBits{1};
      const Sum sum = sums_(block, column);
      return sum >= 0 ? same_bits<SumBits>(sum) + 1 : ~SumBits{0};
    };
    SumBits best[4] = {};  // descending
    for (int64_t column = first; column < end; ++column) {
      SumBits carried = rank(column);
      for (SumBits& held : best) {
        const SumBits lower = smaller(held, carried);
        held = larger(held, carried);
        carried = lower;
      }
    }
    int ties = 1 + int{best[0] == best[3]} + int{best[1] == best[3]} + int{best[2] == best[3]};
    int64_t slot = group * 4;
    for (int64_t column = first; column < end; ++column) {
      const SumBits own = rank(column);
      if (own > best[3] || (own == best[3] && ties-- > 0)) {
        pattern_.columns(block, slot++) = static_cast<int32_t>(column);
      }
    }
  }

  ATTENTILE_HOST_DEVICE void pack(int64_t row, int64_t block, int64_t word) const {
    uint32_t bits = 0;
    for (int index = 0; index < kWordGroups; ++index) bits |= pack_group(row, block, word, index);
    pattern_.positions(row, word) = bits;
  }

  ATTENTILE_HOST_DEVICE void expand(int64_t row, int64_t block, int64_t group) const {
    const Format& format = pattern_.format;
    const int64_t past = smaller((group + 1) * format.m, format.width);
    for (int64_t column = group * format.m; column < past; ++column) dense_(row, column) = dropped_;
    for (int64_t value = group * 2; value < smaller(group * 2 + 2, format.kept()); ++value) {
      const Bits kept = values_(row, value);
      dense_(row, pattern_.column_of_value(row, block, value)) = kept == dropped_ ? 0 : kept;
    }
  }

  int64_t item_;
  bool is_float16_;
  Bits dropped_;
  SparsityPattern pattern_;
  MatrixItem<Bits> values_;
  MatrixItem<Bits> dense_;
  MatrixItem<Bits> copy_;
  MatrixItem<Sum> sums_;
};

// Calls run<kind>().
template <typename Run>
void with_walk_kind(CellWalkKind kind, const Run& run) {
  using enum CellWalkKind;
  if (kind == sum_columns) run.template operator()<sum_columns>();
  if (kind == choose_columns) run.template operator()<choose_columns>();
  if (kind == pack) run.template operator()<pack>();
  if (kind == expand) run.template operator()<expand>();
  if (kind == sample) run.template operator()<sample>();
  if (kind == copy) run.template operator()<copy>();
}

}  // namespace attentile::vnm
