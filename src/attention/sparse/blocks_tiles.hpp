// The dense Hopper kernels that are compiled again for lists of blocks, and their work items. The
// plan takes the first entry of a list that fits the problem.
#pragma once

#include <array>

#include "attention/plans/hopper_tiles.hpp"
#include "base/key_range.hpp"
#include "base/strided.hpp"

namespace attentile::blocks_tiles {

using hopper_tiles::KeyMajorTiles;
using hopper_tiles::kGroupRows;
using hopper_tiles::QueryMajorTiles;
using enum hopper_tiles::Gradients;
using enum hopper_tiles::ScoreFeatures;

// The backward kernels have no form for softcap alone.
inline constexpr auto kScaledSoftcap = static_cast<hopper_tiles::ScoreFeatures>(kScales | kSoftcap);

// Listed blocks are cut into chunks of keys. A query-major kernel's tile is one chunk or any two.
inline constexpr int kChunkKeys = 64;

// Blocks are seldom longer than 128 queries, so more consumers would be idle.
inline constexpr int kGroups = 2;

// Where a tile has rows for only one consumer, so many blocks of threads share a multiprocessor.
inline constexpr int kLoneResidents = 2;

constexpr int residents_for(int groups) { return groups == 1 ? kLoneResidents : 1; }

// At 64 features the exponentials set the pace, and a lone consumer is as fast as two.
inline constexpr auto kForwardTiles = std::to_array<QueryMajorTiles>({
    {kPlain, 64, 64, 1, 128, 3, 2, 4, 2, true},
    {kPlain, 128, 128, 1, 64, 2, 2, 4, 2, true},  // only where two would not both have rows
    {kPlain, 128, 128, kGroups, 128, 2, 2, 4, 2, true},
    {kPlain, 192, 128, kGroups, 128, 2, 2, 4, 1, true},
    {kPlain, 256, 256, kGroups, 64, 2, 2, 3, 1, true},
    {kSoftcap, 128, 128, kGroups, 64, 4, 4, 4, 2, true},
});

inline constexpr auto kQueryGradientTiles = std::to_array<QueryMajorTiles>({
    {kPlain, 64, 64, 1, 128, 3, 2, 3},
    {kPlain, 128, 128, 1, 64, 2, 2, 3},  // likewise
    {kPlain, 128, 128, kGroups, 128, 3, 2, 2},
    {kPlain, 192, 128, kGroups, 64, 3, 3, 3},
    {kPlain, 256, 256, kGroups, 64, 2, 1, 2},
    {kScaledSoftcap, 128, 128, kGroups, 64, 4, 4, 3},
});

struct KeyTiles : KeyMajorTiles {
  int groups = KeyMajorTiles::kGroups;

  constexpr int kept_keys() const { return keys() * groups / KeyMajorTiles::kGroups; }
};

// A tile's queries and keys must each lie in one block.
inline constexpr auto kKeyMajorTiles = std::to_array<KeyTiles>({
    {{kPlain, 64, kDQKV, 128, 2, 2, 2}},
    {{kPlain, 64, kDKV, 64, 2, 4, 4}, 1},
    {{kPlain, 128, kDQKV, 64, 2, 2, 2}},
    {{kPlain, 128, kDKV, 64, 2, 4, 3}},
    {{kPlain, 128, kDKV, 64, 1, 4, 4, 128, true}},
    {{kPlain, 192, kDKV, 64, 1, 4, 3, 128}},
    {{kPlain, 256, kDKV, 64, 1, 2, 2}},
    {{kScaledSoftcap, 128, kDKV, 64, 1, 4, 4, 128, true}},
});

// What the pass that puts a launch's works in order leaves beside that order.
struct OrderState {
  int counter;           // hands the works out
  float works_per_step;  // the inverse of their mean length
};

// A tile of queries and the chunks that it sees: what a QueryWork is to the dense kernels. A pass
// before the kernel leaves it in the workspace, for all the heads that it suits.
struct alignas(16) ListedWork {
  static constexpr int kStripRows = 32;
  static constexpr int kStrips = kGroups * kGroupRows / kStripRows;

  int steps;  // at least 1; 0 marks the end of a block's work
  int item;
  int head;
  int pairs_heads;  // 1 if the second warpgroup has the same queries of the next head, or else 0
  // Each is its first key plus its TileFlags. Chunks past the last key fill up the last step.
  const int* chunks;
  Range<int> queries;
  Range<int> trusted;                        // other keys may be garbage
  Range<int> own_tiles[kGroups];             // a warpgroup skips the other steps; never empty
  Range<int> common[kStrips];                // what all queries of a strip see
  Range<int> visible[kStrips * kStripRows];  // empty for a query that sees none of the chunks

  ATTENTILE_HOST_DEVICE RowSpan rows_of(int group) const {
    const int first = queries.begin + (group - group * pairs_heads) * kGroupRows;
    return {item, head + group * pairs_heads, first, queries.end - first};
  }
  ATTENTILE_HOST_DEVICE RowSpan tokens_of(int group) const { return rows_of(group); }
};

}  // namespace attentile::blocks_tiles
