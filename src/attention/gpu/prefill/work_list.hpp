// The work of the prefill kernels, which the cache's prologue lists from lengths that only the
// device knows. See docs/internals/prefill.md.
#pragma once

#include <cstdint>

#include "base/divisor.hpp"
#include "base/key_range.hpp"
#include "base/strided.hpp"

namespace attentile::cuda::prefill {

// A row is one query of one head. The rows of a group, the heads that share their keys and values,
// are numbered with the head varying fastest. A work item is a tile of one group's rows, over one
// of the parts into which the tile's keys are split.
//
// An entry of the list is a run of one sequence's tiles that are split alike.
struct alignas(16) ListedTiles {
  int first_work;
  int first_slot;  // in the workspace, for the results of the parts if there are several
  int first_tile;
  int parts;
  int item;
  int first_token;
  int queries;
  int keys;
  int section_groups;  // whose keys and values the L2 cache holds together
  int spoiled;         // by a bad length or a missing page
  int64_t position;    // of the first query among the keys
};

// Work items are in two queues. Arithmetic bounds those of the heavy one, which come first, and
// memory those of the light one. A persistent kernel's blocks each prefer one of them.
struct alignas(16) ListTotals {
  // That take part. Anywhere else, ptxas 13.0 keeps its address for the loaders, which then spill.
  int blocks;
  int entries;
  int works;
  int heavy_works;
  int slots;
  int heavy_blocks;
  int busy_multiprocessors;  // that the decode kernel should not count on
  int next[2];               // to be claimed in each queue
  unsigned long long alarm;
};

struct WorkList {
  ListTotals* totals = nullptr;  // null if the call has no prefill kernel
  ListedTiles* entries = nullptr;
};

// How a call's sequences are cut into work items.
struct Tiling {
  static constexpr int kLightRows = 64;  // of a group, in a sequence of the light queue
  static constexpr int kMostParts = 64;
  static constexpr int kLeastPartSteps = 2;
  static constexpr int kSlotsPerBlock = 4;
  // The prologue counts entries and slots in these many bits.
  static constexpr int kEntryBits = 21;
  static constexpr int kSlotBits = 33 - kEntryBits;

  int groups = 0;
  int group_heads = 0;
  Divisor tile_rows;
  Divisor tile_keys;
  int blocks = 0;         // that the card holds at once
  int most_decoded = 0;   // sequences of up to so many queries are left to the decode kernel
  int keys_in_cache = 0;  // of one group, that fit in the part of the L2 cache that they can expect
  bool splits = false;
  // If the decode kernel runs at the same time, what a key of one group costs it on one
  // multiprocessor, as a fraction of a prefill kernel's step. Otherwise 0.
  float decoded_key_cost = 0;

  // Of a group that has this many rows.
  ATTENTILE_HOST_DEVICE int row_tiles(int rows) const {
    return tile_rows.divide(rows + tile_rows.value() - 1).quotient;
  }
};

struct Listing {
  WorkList list;
  Tiling tiling;
  Band band;
  int64_t query_offset = 0;  // unless the cache places the queries
  Strided<const int32_t> query_offsets;

  ATTENTILE_HOST_DEVICE bool present() const { return list.totals != nullptr; }
};

}  // namespace attentile::cuda::prefill
