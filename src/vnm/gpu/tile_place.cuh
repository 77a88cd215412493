// The tiles of a product, and the order in which blocks take them.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/threads.cuh"
#include "vnm/product.hpp"

namespace attentile::cuda::vnm_kernels {

using vnm::kStepColumns;
using vnm::kStepValues;

template <int kTile>
struct TileShape {
  static constexpr int kRows = vnm::kGpuTiles[kTile].rows;
  static constexpr int kColumns = vnm::kGpuTiles[kTile].columns;
  static constexpr int kWarps = vnm::kGpuTiles[kTile].warps;
  static constexpr int kSlabs = vnm::kGpuTiles[kTile].slabs;
  static constexpr int kStages = vnm::kGpuTiles[kTile].stages;
  static constexpr int kLeftStages = vnm::kGpuTiles[kTile].left_stages;
  static constexpr int kThreads = kWarps * kWarpThreads;

  static int64_t blocks(const vnm::Product& product) {
    return product.items.count() * ceil_div<int64_t>(product.first.format.rows, kRows) *
           ceil_div<int64_t>(product.columns, kColumns);
  }
};

struct TilePlace {
  int item;
  int first_row;
  int first_column;
  int rows;  // not positive in a tile that only fills a cluster
  int columns;
};

// Bands of tiles run down first, so that one wave of blocks shares both operands in the L2.
struct TileOrder {
  static constexpr unsigned kBand = 16;

  int rows;
  int columns;
  int tile_rows;
  unsigned down;
  unsigned across;
  unsigned count;

  template <typename Shape>
  static ATTENTILE_HOST_DEVICE TileOrder of(const vnm::Product& product, int64_t items) {
    const auto rows = static_cast<int>(product.first.format.rows);
    const auto columns = static_cast<int>(product.columns);
    const unsigned down = round_up(ceil_div(rows, product.tile_rows), product.sharers);
    const unsigned across = ceil_div(columns, Shape::kColumns);
    return {rows, columns, product.tile_rows,
            down, across,  static_cast<unsigned>(items * down * across)};
  }

  template <typename Shape>
  ATTENTILE_DEVICE TilePlace place(unsigned index) const {
    const unsigned tile = index % (down * across);
    const unsigned band = tile / (kBand * across) * kBand;
    const unsigned height = smaller(kBand, down - band);
    const int first_row = (band + (tile - band * across) % height) * tile_rows;
    const int first_column = (tile - band * across) / height * Shape::kColumns;
    return {static_cast<int>(index / (down * across)), first_row, first_column,
            smaller(tile_rows, rows - first_row), smaller(Shape::kColumns, columns - first_column)};
  }
};

}  // namespace attentile::cuda::vnm_kernels
