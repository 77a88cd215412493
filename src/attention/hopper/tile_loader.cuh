// A warp that feeds a ring with tiles of a tensor.
#pragma once

#include <cstdint>

#include "attention/cached/page_table.hpp"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/tile/ring.cuh"
#include "base/cuda/tile/shared_tile.cuh"
#include "base/key_range.hpp"

namespace attentile::cuda::hopper {

// As SharedTile::load, from a paged cache, with a box for each run of rows in one page. The map's
// items are the pages, and `rows.first` is a multiple of the box's rows. A page that does not exist
// lies outside the map, and so arrives as zeros.
template <int kRows, int kColumns>
ATTENTILE_DEVICE void load_pages(SharedTile<kRows, kColumns>& tile, const CUtensorMap& map,
                                 const RowSpan& rows, const PageTable& table, Barrier& done,
                                 int first_panel = 0) {
  const int box_rows = table.box_rows(kRows);
#pragma unroll 1
  for (int first = 0; first < kRows; first += box_rows) {
    const auto [index, row] = table.page_size.divide(rows.first + first);
    const int page = index < table.width ? table.pages.at(rows.item, 0, 0, index) : -1;
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      copy_box(tile.panels[panel] + first * kPanelRowBytes, map,
               {(first_panel + panel) * kPanelColumns, row, rows.head, page}, done);
    }
  }
}

// Padding and the tail of a cache may hold NaN, which a weight of zero would not silence. So a tile
// that holds such rows lands behind a barrier of the loader's own, and the loader zeroes them
// before it hands the tile on.
class TileLoader {
 public:
  ATTENTILE_DEVICE TileLoader(const CUtensorMap& map, int tensor_rows, Barrier& landed,
                              const PageTable* pages = nullptr)
      : map_(map), tensor_rows_(tensor_rows), landed_(landed), pages_(pages) {}

  // For the whole warp, once it has acquired the item's slot. Rows outside `trusted` become zeros.
  // Both ranges are counted from the tensor's row `origin`.
  template <int kRows, int kColumns, int kStages>
  ATTENTILE_DEVICE void load(SharedTile<kRows, kColumns>& tile, Ring<kStages>& ring, uint32_t item,
                             const RowSpan& rows, Range<int> trusted, int origin) {
    const RowSpan tokens{rows.item, rows.head, origin + rows.first, rows.count};
    if (trusted.covers(rows.first, smaller(kRows, tensor_rows_ - tokens.first))) {
      if (elect_one()) start(tile, tokens, ring.expect(item, sizeof(tile)));
      return;
    }
    if (elect_one()) {
      landed_.arrive_expecting(sizeof(tile));
      start(tile, tokens, landed_);
    }
    landed_.wait(parity_);
    parity_ ^= 1;
    tile.zero_rows({0, smaller(trusted.begin - rows.first, kRows)}, [](int) { return true; });
    tile.zero_rows({larger(trusted.end - rows.first, 0), kRows}, [](int) { return true; });
    fence_shared_writes();
    ring.publish(item);
  }

 private:
  template <typename Tile>
  ATTENTILE_DEVICE void start(Tile& tile, const RowSpan& rows, Barrier& done) const {
    if (pages_ != nullptr && pages_->present()) [[unlikely]] {
      load_pages(tile, map_, rows, *pages_, done);
    } else {
      tile.load(map_, rows, done);
    }
  }

  const CUtensorMap& map_;
  int tensor_rows_;
  Barrier& landed_;
  const PageTable* pages_;
  uint32_t parity_ = 0;
};

// For the warp that picks the work, once it has acquired the round's slot and none is left.
template <typename Work, int kStages>
ATTENTILE_DEVICE void end_work(Work& work, Ring<kStages>& ring, uint32_t round) {
  work.steps = 0;
  ring.publish(round);
  let_next_kernel_start();
}

// For a loading warp: calls visit(work, round) for each work item that passes through the ring.
template <typename Work, int kStages, typename Visit>
ATTENTILE_DEVICE void follow_work(const Work (&works)[kStages], Ring<kStages>& ring, Visit visit) {
  for (uint32_t round = 0;; ++round) {
    const Work& work = works[ring.wait(round)];
    if (work.steps == 0) return;
    visit(work, round);
    __syncwarp();
    ring.release(round);
  }
}

// An array in shared memory that some kernels do not want. Put it after the other tiles, where its
// one byte costs no padding. Do not mark it [[no_unique_address]]: nvcc 13.0 then lays the struct
// out differently for the device and for the host, which sizes the launch.
template <typename T, int kCount>
struct Slots {
  T items[kCount];
  ATTENTILE_DEVICE T& operator[](int index) { return items[index]; }
};

template <typename T>
struct Slots<T, 0> {};

}  // namespace attentile::cuda::hopper
