// Fills a tile of keys or values from a paged cache, with a box for each run of rows in one page.
#pragma once

#include "attention/cached/page_table.hpp"
#include "base/cuda/tile/shared_tile.cuh"

namespace attentile::cuda {

// As SharedTile::load, where the map's items are the pages and `rows.first` is a multiple of the
// box's rows. A page that does not exist lies outside the map, and so arrives as zeros.
template <int kRows, int kColumns>
ATTENTILE_DEVICE void load_pages(SharedTile<kRows, kColumns>& tile, const CUtensorMap& map,
                                 const RowSpan& rows, const PageTable& table, Barrier& done) {
  const int box_rows = table.box_rows(kRows);
#pragma unroll 1
  for (int first = 0; first < kRows; first += box_rows) {
    const auto [index, row] = table.page_size.divide(rows.first + first);
    const int page = index < table.width ? table.pages.at(rows.item, 0, 0, index) : -1;
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      copy_box(tile.panels[panel] + first * kPanelRowBytes, map,
               {panel * kPanelColumns, row, rows.head, page}, done);
    }
  }
}

}  // namespace attentile::cuda
