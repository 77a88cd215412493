// Every Hopper tangent kernel that is compiled. The plan takes the first that fits the problem.
#pragma once

#include "attention/plans/hopper_tiles.hpp"

namespace attentile::hopper_tiles {

// Keys and values share one ring, which has the stages of both.
inline constexpr auto kTangentTiles = std::to_array<QueryMajorTiles>({
    {kPlain, 64, 64, 2, 128, 6, 6, 2, 1, true},
    {kPlain, 96, 96, 2, 96, 3, 3, 2, 1, true},
    {kPlain, 128, 128, 2, 96, 3, 3, 2, 1, true},
    {kPlain, 256, 256, 2, 64, 2, 1, 2},
    {kBiased, 64, 64, 3, 64, 4, 4, 2},
    {kGeneral, 64, 64, 2, 64, 4, 4, 2},
    {kGeneral, 128, 128, 2, 64, 3, 3, 2},
    {kGeneral, 256, 256, 2, 32, 2, 2, 2},
});

// Of 64 columns each. Four hold a bias and its tangent for two steps, if there is room.
constexpr int bias_panels(const QueryMajorTiles& tiles) { return tiles.key_features > 128 ? 2 : 4; }

}  // namespace attentile::hopper_tiles
