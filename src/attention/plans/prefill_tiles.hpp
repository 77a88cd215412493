// Every prefill kernel that is compiled. The plan takes the first of a list that is wide enough.
#pragma once

#include <array>

#include "attention/plans/hopper_tiles.hpp"
#include "attention/plans/portable_tiles.hpp"

namespace attentile::prefill_tiles {

inline constexpr int kMostFeatures = 256;

// Gathering costs more than the copy engine's loads, so tiles have as many rows as the registers
// allow. It also takes longer, and float8 holds a slot for one more step, so the rings are long.
inline constexpr auto kHopper = std::to_array<hopper_tiles::QueryMajorTiles>({
    {hopper_tiles::kPlain, 64, 64, 3, 128, 4, 4, 4, 2},
    {hopper_tiles::kPlain, 128, 128, 3, 64, 5, 5, 4, 1},
    {hopper_tiles::kPlain, 256, 256, 2, 64, 3, 2, 4, 1},
});

inline constexpr std::array kPortable = {
    PortableForward{{PortableTiles::kPlain, 64, 128, 64, 4, 2}},
    PortableForward{{PortableTiles::kPlain, 128, 128, 64, 4, 2}},
    PortableForward{{PortableTiles::kPlain, 256, 64, 64, 4, 1}},
};

}  // namespace attentile::prefill_tiles
