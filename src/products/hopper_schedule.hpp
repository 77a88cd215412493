// How a product is dealt to the Hopper kernel's persistent blocks. All of it is in 32 bits, since
// lone warps work through it and the card waits for them.
#pragma once

#include "products/schedule.hpp"

namespace attentile::products {

// Factors are loaded in bands of this many rows or columns, and a warpgroup sums one band of rows.
inline constexpr int kBandSize = 64;
// A warp stores this many rows.
inline constexpr int kStoredRows = 16;
// For the 16-bit types, if the result has more than kTileColumns.
inline constexpr int kWideTileColumns = 128;
inline constexpr int kHopperSharedBytes = 227 << 10;

// The steps of an unaligned left factor take more shared memory.
ATTENTILE_HOST_DEVICE constexpr int hopper_stages(bool unaligned_left) {
  return unaligned_left ? 5 : 6;
}

// A product's sizes and its triangle.
struct Extent {
  static constexpr int kNoBound = 1 << 30;  // no axis is longer than half of this

  int rows = 0;
  int columns = 0;
  int terms = 0;
  int lowest_term = -kNoBound;  // of term - row
  int highest_term = kNoBound;
  int highest_column = kNoBound;  // of column - row

  ATTENTILE_HOST_DEVICE bool cuts_terms() const {
    return lowest_term != -kNoBound || highest_term != kNoBound;
  }

  // The terms that count for any of `count` rows.
  ATTENTILE_HOST_DEVICE Range<int> terms_of(int first_row, int count) const {
    if (first_row >= rows) return {};
    return {clamped(first_row + lowest_term, 0, terms),
            clamped(first_row + count + highest_term, 0, terms)};
  }

  // How many columns are computed in any of the rows before `end_row`.
  ATTENTILE_HOST_DEVICE int columns_of(int end_row) const {
    return clamped(end_row + highest_column, 0, columns);
  }
};

// Some of the tiles in a row of tiles.
struct TileRun {
  int item;
  int first_row;
  int first_column;
  int live_columns;  // tiles from here on are not computed
  int end_column;    // nor, from here on, filled
  int first_term;    // of each summand; it begins a whole step
  int end_term;
  int steps;  // of a tile, in all its summands
};

struct HopperSchedule {
  Extent extent;
  int items = 0;
  int summands = 1;
  int tile_columns = kTileColumns;
  int row_tiles = 0;
  // A row of tiles is dealt to this many runs in turn, so neighbours write neighbouring memory.
  int runs = 1;
  // Within a section of items the longest rows go first. Each but the last, which takes the items
  // left over, is padded to `section_places` with empty runs.
  int sections = 1;
  int section_items = 1;
  int section_places = 1;
  int places = 0;
  bool fills = false;
  // Whether the left factor's steps all fit in shared memory, where they then serve a whole run.
  bool keeps_left = false;
  // Whether each run takes one stretch of its row instead, as an unaligned result needs.
  bool adjacent_tiles = false;

  ATTENTILE_HOST_DEVICE int column_step() const {
    return adjacent_tiles ? tile_columns : runs * tile_columns;
  }

  ATTENTILE_HOST_DEVICE TileRun run_at(unsigned place, int step_terms) const {
    const auto take = [&](unsigned size) {
      const unsigned digit = place % size;
      place /= size;
      return static_cast<int>(digit);
    };
    const int section = smaller(static_cast<int>(place / unsigned(section_places)), sections - 1);
    const int first_item = section * section_items;
    place -= static_cast<unsigned>(section * section_places);
    TileRun run{};
    const int index = take(unsigned(runs));
    run.first_column = index * tile_columns;
    run.item =
        first_item + take(unsigned(section == sections - 1 ? items - first_item : section_items));
    const auto rank = static_cast<int>(place);
    if (rank >= row_tiles) return run;

    const bool upper = extent.lowest_term > -Extent::kNoBound;
    run.first_row = (upper ? rank : row_tiles - 1 - rank) * kTileRows;
    run.live_columns = extent.columns_of(run.first_row + kTileRows);
    run.end_column = fills ? extent.columns : run.live_columns;
    if (adjacent_tiles) {
      const int stretch = ceil_div(run.end_column, runs * tile_columns) * tile_columns;
      run.first_column = index * stretch;
      run.end_column = smaller(run.end_column, run.first_column + stretch);
      run.live_columns = smaller(run.live_columns, run.end_column);
    }
    const Range<int> terms = extent.terms_of(run.first_row, kTileRows);
    run.first_term = terms.begin / step_terms * step_terms;
    run.end_term = terms.end;
    run.steps = ceil_div(run.end_term - run.first_term, step_terms) * summands;
    return run;
  }
};

}  // namespace attentile::products
