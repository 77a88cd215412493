// The passes around the tiled kernels that packed sequences need.
#pragma once

#include "attention/packed/row_moves.hpp"
#include "attention/packed/slope_gradient.hpp"
#include "attention/packed/tile_map.hpp"

namespace attentile::cuda {

// Places the sequences, and fills in the tiles' owners and the key ranges.
void launch_tile_map(const varlen::PackedTileMap& tile_map, void* stream);

void launch_gather(const varlen::PackedTileMap& tile_map, const varlen::RowMoves& inputs,
                   void* stream);
void launch_delivery(const varlen::PackedTileMap& tile_map, const varlen::RowMoves& results,
                     void* stream);
void launch_slope_totals(const varlen::PackedTileMap& tile_map,
                         const varlen::SlopeGradient& gradient, void* stream);

}  // namespace attentile::cuda
