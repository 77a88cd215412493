// How a product is shared among a GPU's blocks.
#pragma once

#include <cstdint>

#include "base/swizzle.hpp"
#include "products/product.hpp"

namespace attentile::products {

inline constexpr int kTileRows = 128;
inline constexpr int kTileColumns = 64;
inline constexpr int kStages = 3;
// One more row holds the block's task.
inline constexpr int kSharedBytes = (kStages * (kTileRows + kTileColumns) + 1) * kPanelRowBytes;

// A step multiplies as many terms as fill a row of a panel in shared memory.
ATTENTILE_HOST_DEVICE constexpr int terms_in_step(int64_t element_bytes) {
  return kPanelRowBytes / static_cast<int>(element_bytes);
}

struct Schedule {
  int row_tiles = 0;
  // A row of tiles is dealt to this many blocks in turn, so neighbours write neighbouring memory.
  int runs = 0;
  // A tile's steps are cut into this many parts, whose sums go through the workspace.
  int64_t parts = 1;
  // So many items run side by side, the longest rows of tiles first.
  int64_t section_items = 1;
  // Whether the left factor's steps all fit in shared memory, where they then serve a whole run.
  bool keeps_left = false;

  ATTENTILE_HOST_DEVICE int64_t blocks(const Product& product) const {
    return product.items.count * row_tiles * runs * parts;
  }
};

// One block's tiles, and the steps that it takes in each.
struct BlockTask {
  int64_t item;
  int first_row;
  int first_column;
  int column_step;   // from one of its tiles to the next
  int live_columns;  // tiles from here on are not computed
  int end_column;    // nor, from here on, filled
  Range<int> terms;  // of each summand; it begins at a whole step
  int64_t first_summand;
  int first_term;
  int steps;

  ATTENTILE_HOST_DEVICE BlockTask(const Product& product, const Schedule& schedule, int64_t block,
                                  int step_terms) {
    const int64_t part = block % schedule.parts;
    const int64_t run = block / schedule.parts;
    first_column = static_cast<int>(run % schedule.runs) * kTileColumns;
    column_step = schedule.runs * kTileColumns;
    find_rows(product, schedule, run / schedule.runs);

    const int64_t end_row = smaller<int64_t>(first_row + kTileRows, product.rows);
    live_columns = static_cast<int>(product.columns_of(end_row));
    end_column = product.fills ? static_cast<int>(product.columns) : live_columns;
    const Range<int64_t> seen = product.terms_of(first_row, end_row);
    terms = {static_cast<int>(seen.begin) / step_terms * step_terms, static_cast<int>(seen.end)};

    const int summand_steps = ceil_div(terms.end - terms.begin, step_terms);
    const int64_t all_steps = summand_steps * product.summands.count;
    const int64_t part_steps = ceil_div(all_steps, schedule.parts);
    const int64_t first_step = smaller(part * part_steps, all_steps);
    steps = static_cast<int>(smaller(part_steps, all_steps - first_step));
    first_summand = first_step / larger(summand_steps, 1);
    first_term =
        terms.begin + static_cast<int>(first_step - first_summand * summand_steps) * step_terms;
  }

 private:
  ATTENTILE_HOST_DEVICE void find_rows(const Product& product, const Schedule& schedule,
                                       int64_t index) {
    const int64_t first_item =
        index / (schedule.section_items * schedule.row_tiles) * schedule.section_items;
    const int64_t items = smaller(schedule.section_items, product.items.count - first_item);
    const int64_t place = index - first_item * schedule.row_tiles;
    const int rank = static_cast<int>(place / items);
    item = first_item + place % items;
    first_row = (product.triangle == Triangle::left_upper ? rank : schedule.row_tiles - 1 - rank) *
                kTileRows;
  }
};

}  // namespace attentile::products
