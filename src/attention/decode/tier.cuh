// What a build of the decode kernel knows at compile time.
#pragma once

#include "attention/decode/parameters.hpp"
#include "base/cuda/ptx/threads.cuh"
#include "base/swizzle.hpp"

namespace attentile::cuda::decode {

inline constexpr int kThreads = DecodeTiles::kWarps * kWarpThreads;

// Shared memory holds the queries and then the stages, in blocks of rows that are each swizzled by
// themselves.
inline constexpr int kBlockRows = 16;
inline constexpr int kPanelBytes = kBlockRows * kPanelRowBytes;

ATTENTILE_DEVICE int own_warp() { return threadIdx.x / kWarpThreads; }

// With 0 features it takes every call. Otherwise all rows have that width and are aligned vectors,
// so its loops are unrolled: a scheduler has only two warps, and every instruction counts.
template <typename ElementType, int kFeatures = 0>
struct Tier {
  using Element = ElementType;
  static constexpr bool kFixed = kFeatures != 0;
  static constexpr int kUnrolling = kFixed ? 4 : 1;

  static ATTENTILE_DEVICE DecodeTiles tiles_of(const Parameters& call) {
    DecodeTiles tiles = call.tiles;
    if constexpr (kFixed) {
      tiles.columns = kFeatures;
      tiles.column_parts = 1;
      tiles.keys = DecodeTiles::keys_at_fixed_width(kFeatures);
      tiles.key_pitch = tiles.value_pitch = kFeatures * sizeof(Element);
    }
    return tiles;
  }
};

}  // namespace attentile::cuda::decode
