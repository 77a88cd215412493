// What a build of the decode kernel knows at compile time.
#pragma once

#include <type_traits>

#include "attention/decode/parameters.hpp"
#include "base/cuda/ptx/threads.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "base/float8.hpp"
#include "base/swizzle.hpp"

namespace attentile::cuda::decode {

inline constexpr int kThreads = DecodeTiles::kWarps * kWarpThreads;

// Shared memory holds the queries and then the stages, in blocks of rows that are each swizzled by
// themselves.
inline constexpr int kBlockRows = 16;
inline constexpr int kPanelBytes = kBlockRows * kPanelRowBytes;

ATTENTILE_DEVICE int own_warp() { return threadIdx.x / kWarpThreads; }
ATTENTILE_DEVICE char* shared_memory() { return &dynamic_shared_memory<char>(); }

// Products are of Elements, and the cache holds Stored numbers. With 0 features it takes every
// call. Otherwise all rows have that width and are aligned vectors, so its loops are unrolled: a
// scheduler has only two or three warps, and every instruction counts.
template <typename ElementType, typename StoredType, int kFeatures = 0>
struct Tier {
  using Element = ElementType;
  using Stored = StoredType;
  static constexpr bool kFloat8 = std::is_same_v<Stored, Float8>;
  // Of the results, if this build knows it.
  using Result = std::conditional_t<kFloat8, void, Element>;
  static constexpr bool kFloat32 = std::is_same_v<Element, float>;
  static constexpr bool kFixed = kFeatures != 0;
  static constexpr int kUnrolling = kFixed ? 4 : 1;
  static constexpr int kRowBytes = kFeatures * sizeof(Stored);
  static constexpr bool kPaired = DecodeTiles::pairs_at_fixed_width(kRowBytes);
  static constexpr int kFirstValueByte = kPaired ? kRowBytes : 0;  // in its row of shared memory
  static constexpr int kResidentBlocks = kFixed ? DecodeTiles::blocks_at_fixed_width(kRowBytes) : 2;

  // For the whole warp. Where there are registers to spare, the compiler then keeps the value, and
  // does not work it out again for every tile.
  template <typename Integer>
  static ATTENTILE_DEVICE Integer kept(Integer value) {
    return kFixed && kFeatures <= 128 ? unhoisted(value) : value;
  }

  static ATTENTILE_DEVICE DecodeTiles tiles_of(const Parameters& call) {
    DecodeTiles tiles = call.tiles;
    if constexpr (kFixed) {
      tiles.columns = tiles.warp_columns = kFeatures;
      tiles.column_shift = 0;
      tiles.column_parts = 1;
      tiles.keys = DecodeTiles::keys_at_fixed_width(kRowBytes);
      tiles.query_pitch = kFeatures * sizeof(Element);
      tiles.key_pitch = larger(kRowBytes, kPanelRowBytes);
      tiles.value_pitch = kPaired ? 0 : kRowBytes;
    }
    return tiles;
  }
};

}  // namespace attentile::cuda::decode
