// The shapes that the GPU's plan and its kernels agree on.
#pragma once

#include <cstdint>

#include "base/element_type.hpp"

namespace attentile::selection {

// In a tile of products, a row is a key and a column is one head of one query.
inline constexpr int kHopperKeys = 64;
inline constexpr int kHopperRowBytes = 512;  // of a key, at most
inline constexpr int kPortableKeys = 128;

// How many blocks run on a multiprocessor at once.
inline constexpr int kPortableResidentBlocks = 2;
inline constexpr int kResidentSearches = 2;

// A call whose items have no more columns than half of these gets that many.
constexpr int hopper_columns(int64_t element_bytes) { return element_bytes == 4 ? 128 : 256; }
constexpr int portable_columns(int64_t element_bytes) { return element_bytes == 4 ? 64 : 128; }

inline constexpr int kLeastSlots = 4;
inline constexpr int kRanksAtOnce = 4;  // that a thread reads; rows of ranks are multiples of it

// Each query gets `count` columns, called slots: a power of two that divides a tile's columns, or
// else several whole tiles. Spare slots repeat a head and share its weight, because a slot of zeros
// would make NaN of an infinite key.
struct HeadSlots {
  int tile_columns = 0;
  int count = 0;
  int period = 0;  // slot s holds head s % period % H. It is below 2 H, and divides `count`
  int log2_tile_queries = 0;

  ATTENTILE_HOST_DEVICE int in_tile() const { return smaller(count, tile_columns); }
  ATTENTILE_HOST_DEVICE int tile_queries() const { return 1 << log2_tile_queries; }
  // A query's heads are scored in so many launches, each of which adds to the last one's scores.
  ATTENTILE_HOST_DEVICE int groups() const { return count / in_tile(); }
};

inline constexpr int kMostChainTiles = 128;
inline constexpr int kHeadsCostInKeyTiles = 4;  // what it takes to change to another tile of heads

// How blocks divide a slab's tiles of heads. A chain is every abreast-th of them, up to
// chain_tiles. The keys that a chain's tiles need are laid end to end and cut into equal shares,
// one for each block. Chains that are abreast run at the same time, and so find each other's keys
// in the L2 cache.
struct Schedule {
  int abreast = 1;
  int chain_tiles = 1;
  int shares = 1;
  bool in_step = false;  // tiles of one chain may need the same keys

  int chains(int tiles) const { return ceil_div(tiles, abreast * chain_tiles) * abreast; }
};

// Its rows are numbered by item, and then by query.
struct Slab {
  int64_t first_item = 0;
  int64_t first_query = 0;
  int first_key = 0;
  int items = 0;
  int queries = 0;
  int keys = 0;

  ATTENTILE_HOST_DEVICE int rows() const { return items * queries; }
  // Those of each item.
  ATTENTILE_HOST_DEVICE int tiles(const HeadSlots& slots) const {
    return (queries + slots.tile_queries() - 1) >> slots.log2_tile_queries;
  }
};

}  // namespace attentile::selection
