// Every tangent kernel that is compiled for a GPU. The plan takes the first entry of a list that
// fits the problem and the card.
#pragma once

#include <array>

#include "attention/plans/portable_tiles.hpp"

namespace attentile {

// Each tile has its tangent beside it.
struct TangentTiles : PortableTiles {
  constexpr int64_t tile_bytes() const {
    return 2 * bytes(passing, features) +
           (wide() ? panel_bytes() : 2 * bytes(kept + passing, features));
  }
};

// A block gives `features` keys of the results.
struct ScoreTangentTiles : PortableTiles {
  constexpr int64_t tile_bytes() const { return panel_bytes(); }
};

namespace portable_tiles {

inline constexpr std::array kTangent = {
    TangentTiles{{kPlain, 64, 128, 32, 4, 2}},
    TangentTiles{{kGeneral, 64, 64, 64, 4, 1}},
    TangentTiles{{kGeneral, 128, 64, 32, 4, 1}},
    TangentTiles{{kGeneral | kWide, 256, 128, 32, 8, 1}},
    TangentTiles{{kSplit | kWgmma, 64, 128, 64, 8, 1}},
    TangentTiles{{kSplit | kWgmma, 128, 128, 32, 8, 1}},
    TangentTiles{{kSplit | kGeneral | kWide, 128, 64, 32, 4, 1}},
};

inline constexpr std::array kScoreTangents = {
    ScoreTangentTiles{{kGeneral | kWide, 256, 128, 32, 8, 1}},
    ScoreTangentTiles{{kSplit | kGeneral | kWide, 256, 128, 32, 8, 1}},
};

}  // namespace portable_tiles
}  // namespace attentile
