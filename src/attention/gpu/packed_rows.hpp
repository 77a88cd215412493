// The passes around the tiled kernels that packed sequences need.
#pragma once

#include "attention/gpu/alarm.hpp"
#include "attention/packed/spare_rows.hpp"
#include "attention/packed/tile_map.hpp"

namespace attentile::cuda {

void launch_tile_map(const varlen::Sequences& sequences, const varlen::PackedTileMap& tile_map,
                     void* stream);

void launch_spare_rows(const varlen::SpareRows& spare, void* stream);

// The gradient of ALiBi's slopes, from the share of each of a kernel's tiles of queries.
struct SlopeTotals {
  varlen::PackedTileMap tile_map;
  int sequences;
  int heads;
  const double* shares;  // [heads, tiles of the map, shares_per_tile]
  int shares_per_tile;
  Numbers gradient;
  Alarm alarm;
};

void launch_slope_totals(const SlopeTotals& totals, void* stream);

}  // namespace attentile::cuda
