// Every portable attention kernel that is compiled. The plan takes the first entry of a list that
// fits the problem and the card.
#pragma once

#include <array>
#include <cstdint>

#include "base/host_device.hpp"
#include "base/swizzle.hpp"

namespace attentile {

// The least shared memory that a block can have on any card since Ampere.
inline constexpr int64_t kPortableLeastSharedBytes = int64_t{99} * 1024;

// The tensor-core instruction. Hopper runs mma.sync well below wgmma's rate, and float32 needs
// three products for one, so the plain float32 kernels are also compiled with wgmma.
enum class Products : uint8_t { mma, wgmma };

// A block keeps some rows of one side, queries or keys, while the other side's pass by.
struct PortableTiles {
  enum Traits : unsigned {
    kPlain = 0,
    kGeneral = 1,  // takes every score modifier, and any scale
    kSplit = 2,    // for float32; the others are for the 16-bit types
    // Whole rows do not fit, so both sides pass through in panels, and a block gives only
    // `features` columns of the result. Such a kernel takes any feature size.
    kWide = 4,
    kWgmma = 8,
  };

  unsigned traits;
  int features;
  int kept;
  int passing;
  int warps;
  int slabs;       // of 16 rows, in each warp's part of the scores
  int stages = 1;  // of passing queries

  constexpr bool general() const { return (traits & kGeneral) != 0; }
  constexpr bool split() const { return (traits & kSplit) != 0; }
  constexpr bool wide() const { return (traits & kWide) != 0; }
  constexpr Products products() const {
    return (traits & kWgmma) != 0 ? Products::wgmma : Products::mma;
  }
  constexpr int threads() const { return warps * 32; }

  // In the key-major kernel: whether weights reach their next product through shared memory, and
  // whether it can add up dQ as well.
  constexpr bool shares_weights() const { return kept < warps * slabs * 16; }
  constexpr bool sums_queries() const { return !split() && !wide(); }

  constexpr int64_t bytes(int rows, int columns) const {
    return int64_t{rows} * round_up(columns, kPanelColumns) * (split() ? 4 : 2);
  }
  constexpr int64_t panel_bytes(int columns = kPanelColumns) const {
    return 2 * bytes(kept + passing, columns);
  }
};

struct PortableForward : PortableTiles {
  constexpr int64_t tile_bytes() const {
    return bytes(passing, features) + (wide() ? panel_bytes() : bytes(kept + passing, features));
  }
};

struct PortableQueryGradient : PortableTiles {
  constexpr int64_t tile_bytes() const {
    return wide() ? bytes(passing, features) + panel_bytes() : 2 * bytes(kept + passing, features);
  }
};

struct PortableKeyGradients : PortableTiles {
  constexpr int64_t tile_bytes() const {
    const int score_tiles = (shares_weights() ? 1 : 0) + (sums_queries() ? 1 : 0);
    return (wide() ? panel_bytes() : 2 * bytes(kept, features)) +
           2 * bytes(stages * passing, features) + score_tiles * bytes(kept, passing);
  }
};

// In these two, `features` is the width of a panel.
struct PortableWeights : PortableTiles {
  constexpr int64_t tile_bytes() const { return panel_bytes(features); }
};

struct PortableBiasGradient : PortableTiles {
  constexpr int64_t tile_bytes() const {
    return panel_bytes(features) + int64_t{kept} * passing * 4;
  }
};

// An upper bound, which each kernel asserts. What a kernel keeps beside its tiles is a few numbers
// for each row, and fits in what 96 KB of tiles leave of 99.
template <typename Tiles>
constexpr int64_t shared_bytes_of(const Tiles& tiles) {
  const int64_t kilobytes = tiles.tile_bytes() == int64_t{96} * 1024 ? 3 : 8;
  return tiles.tile_bytes() + kilobytes * 1024;
}

namespace portable_tiles {

using enum PortableTiles::Traits;

inline constexpr std::array kForward = {
    PortableForward{{kPlain, 64, 128, 128, 4, 2}},
    PortableForward{{kPlain, 128, 128, 64, 4, 2}},
    PortableForward{{kPlain, 256, 64, 64, 4, 1}},
    PortableForward{{kGeneral, 64, 64, 64, 4, 1}},
    PortableForward{{kGeneral, 128, 64, 64, 4, 1}},
    PortableForward{{kGeneral, 256, 64, 64, 4, 1}},
    PortableForward{{kGeneral | kWide, 256, 128, 64, 8, 1}},
    PortableForward{{kSplit | kWgmma, 64, 64, 64, 4, 1}},
    PortableForward{{kSplit | kWgmma, 128, 64, 64, 4, 1}},
    PortableForward{{kSplit, 64, 64, 64, 4, 1}},
    PortableForward{{kSplit, 128, 64, 64, 4, 1}},
    PortableForward{{kSplit | kGeneral, 64, 64, 64, 4, 1}},
    PortableForward{{kSplit | kGeneral, 128, 64, 64, 4, 1}},
    PortableForward{{kSplit | kGeneral | kWide, 256, 64, 32, 4, 1}},
};

inline constexpr std::array kQueryGradient = {
    PortableQueryGradient{{kPlain, 64, 128, 64, 4, 2}},
    PortableQueryGradient{{kPlain, 128, 128, 32, 4, 2}},
    PortableQueryGradient{{kGeneral, 64, 64, 64, 4, 1}},
    PortableQueryGradient{{kGeneral, 128, 64, 64, 4, 1}},
    PortableQueryGradient{{kGeneral, 256, 64, 32, 4, 1}},
    PortableQueryGradient{{kGeneral | kWide, 256, 128, 32, 8, 1}},
    PortableQueryGradient{{kSplit | kWgmma, 64, 64, 64, 4, 1}},
    PortableQueryGradient{{kSplit | kWgmma, 128, 128, 64, 8, 1}},
    PortableQueryGradient{{kSplit, 64, 64, 64, 4, 1}},
    PortableQueryGradient{{kSplit, 128, 64, 32, 4, 1}},
    PortableQueryGradient{{kSplit | kGeneral, 64, 64, 64, 4, 1}},
    PortableQueryGradient{{kSplit | kGeneral, 128, 64, 32, 4, 1}},
    PortableQueryGradient{{kSplit | kGeneral | kWide, 256, 64, 32, 4, 1}},
};

inline constexpr std::array kKeyGradients = {
    PortableKeyGradients{{kPlain, 64, 128, 32, 4, 2, 2}},
    PortableKeyGradients{{kPlain, 128, 128, 64, 8, 2, 2}},
    PortableKeyGradients{{kPlain, 128, 64, 64, 4, 1, 1}},
    PortableKeyGradients{{kPlain, 256, 64, 64, 8, 1, 2}},
    PortableKeyGradients{{kGeneral, 64, 64, 64, 4, 1, 2}},
    PortableKeyGradients{{kGeneral, 128, 64, 32, 4, 1, 2}},
    PortableKeyGradients{{kGeneral, 256, 64, 64, 8, 1, 1}},
    PortableKeyGradients{{kGeneral | kWide, 128, 128, 32, 8, 1}},
    PortableKeyGradients{{kSplit | kWgmma, 64, 64, 64, 4, 1, 1}},
    PortableKeyGradients{{kSplit | kWgmma, 128, 128, 32, 8, 1, 2}},
    PortableKeyGradients{{kSplit, 64, 64, 64, 4, 1, 1}},
    PortableKeyGradients{{kSplit, 128, 64, 32, 4, 1, 1}},
    PortableKeyGradients{{kSplit | kGeneral, 64, 64, 32, 4, 1, 2}},
    PortableKeyGradients{{kSplit | kGeneral, 128, 64, 32, 4, 1, 1}},
    PortableKeyGradients{{kSplit | kGeneral | kWide, 128, 64, 32, 4, 1}},
};

inline constexpr std::array kWeights = {
    PortableWeights{{kGeneral | kWide, 64, 128, 64, 8, 1}},
    PortableWeights{{kSplit | kGeneral | kWide, 64, 64, 64, 4, 1}},
};

inline constexpr std::array kBiasGradient = {
    PortableBiasGradient{{kGeneral | kWide, 128, 128, 128, 8, 2}},
    PortableBiasGradient{{kGeneral | kWide, 64, 128, 64, 8, 2}},
    PortableBiasGradient{{kSplit | kGeneral | kWide, 64, 64, 64, 4, 1}},
};

}  // namespace portable_tiles
}  // namespace attentile
