// Joins a tile map's plan to a call's memory.
#pragma once

#include <cstddef>

#include "attention/packed/plan.hpp"
#include "attention/packed/slope_gradient.hpp"
#include "attention/packed/validate.hpp"

namespace attentile {

struct BoundTileMap {
  varlen::PackedTileMap packed_map;
  varlen::RowMoves inputs;
  varlen::RowMoves results;
  AttentionData dense;
  varlen::SlopeGradient slope_gradient{};
};

BoundTileMap bind_tile_map(const ValidatedVarlen& call, const TileMapPlan& plan,
                           std::byte* workspace);

}  // namespace attentile
