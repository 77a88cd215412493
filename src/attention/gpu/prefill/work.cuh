// One work item of the prefill kernels: a tile of a group's rows, and a run of the keys they see.
#pragma once

#include "attention/gpu/prefill/call.hpp"
#include "base/cuda/ptx/barrier.cuh"
#include "base/tile_schedule.hpp"

namespace attentile::cuda::prefill {

// It lies in shared memory. Rows are counted from the tile's first.
struct Work {
  int steps;   // tiles of keys: at least one, even if no row sees a key
  int slot;    // if there are several parts
  int listed;  // its entry
  int item;
  int first_token;  // of the sequence
  int first_head;
  int first_row;  // among the group's
  int rows;
  int part;
  int parts;
  Range<int> keys;
  Range<int> first_band;  // of the sequence's first query, reaching below key 0 where that matters
  float scale;            // with that of the keys; NaN if the results are to take the exact route
  float value_scale;
  int64_t position;  // of the sequence's first query
  int key_head;
  int value_head;

  struct Place {
    int head;
    int query;
  };

  // Rows past the last repeat it.
  ATTENTILE_DEVICE Place place(const Call& call, int row) const {
    const auto [query, head] = call.group_heads.divide(first_row + smaller(row, rows - 1));
    return {first_head + head, query};
  }

  // Of this item's keys.
  ATTENTILE_DEVICE Range<int> visible(const Call& call, int row) const {
    const int query = place(call, row).query;
    return keys.intersect({first_band.begin + query, first_band.end + query});
  }

  ATTENTILE_DEVICE uint32_t query_number(const Call& call, Place at) const {
    return call.q.number(item, at.head, first_token + at.query);
  }

  template <typename Element>
  ATTENTILE_DEVICE Element* result_row(const Call& call, Place at) const {
    return call.out.row<Element>(item, at.head, first_token + at.query);
  }

  // For a whole warp. `numbering` is first_work, or first_slot if the number is that of a slot.
  ATTENTILE_DEVICE void describe(const Call& call, int number,
                                 int ListedTiles::*numbering = &ListedTiles::first_work) {
    listed = find_entry(call.list, number, numbering);
    const ListedTiles& entry = call.list.entries[listed];
    item = entry.item;
    first_token = entry.first_token;
    position = entry.position;
    parts = entry.parts;
    const unsigned own = number - entry.*numbering;
    slot = entry.first_slot + own;
    part = own % parts;
    find_rows(call, entry, entry.first_tile + own / parts);
    find_keys(call, entry);
    find_heads(call);
  }

 private:
  // The last that does not begin after the number. The lanes look at 32 entries at a time.
  static ATTENTILE_DEVICE int find_entry(const WorkList& list, int number,
                                         int ListedTiles::*numbering) {
    const int count = warp_uniform(list.totals->entries);
    int found = 0;
#pragma unroll 1
    for (unsigned span = count; span > 1;) {
      span = ceil_div<unsigned>(span, kWarpThreads);
      const int own = found + fresh_thread_index() % kWarpThreads * span;
      const bool reached = own < count && list.entries[own].*numbering <= number;
      found += (__popc(__ballot_sync(kWholeWarp, reached)) - 1) * span;
    }
    return found;
  }

  ATTENTILE_DEVICE void find_rows(const Call& call, const ListedTiles& entry, int number) {
    const Tiling& tiling = call.tiling;
    const int group_rows = entry.queries * tiling.group_heads;
    const TileSchedule::Tile tile =
        TileSchedule{1, tiling.groups, tiling.row_tiles(group_rows), entry.section_groups}.tile(
            number);
    const Range<int> own = query_tile(tile.rank, tiling.tile_rows.value(), group_rows);
    first_head = tile.head * tiling.group_heads;
    first_row = own.begin;
    rows = own.size();
  }

  ATTENTILE_DEVICE void find_keys(const Call& call, const ListedTiles& entry) {
    const auto near = [&](int64_t key) {
      return static_cast<int>(clamped<int64_t>(key, -entry.queries, entry.keys));
    };
    first_band = {near(position - call.band.left), near(position + call.band.right + 1)};
    const Range<int> seen = Range<int>{0, entry.keys}.intersect(
        {first_band.begin + place(call, 0).query, first_band.end + place(call, rows).query});
    const int tile_keys = call.tiling.tile_keys.value();
    const unsigned tiles = call.tiling.tile_keys.divide(seen.size() + tile_keys - 1).quotient;
    const auto first = static_cast<int>(tiles * part / parts);
    const auto end = static_cast<int>(tiles * (part + 1) / parts);
    keys = first == end
               ? Range<int>{}
               : seen.intersect({seen.begin + first * tile_keys, seen.begin + end * tile_keys});
    steps = larger(end - first, 1);
  }

  ATTENTILE_DEVICE void find_heads(const Call& call) {
    constexpr float kWidestScale = 1e20F;  // as in is_extreme_scale
    key_head = call.heads_per_key_head.divide(first_head).quotient;
    value_head = call.heads_per_value_head.divide(first_head).quotient;
    value_scale = call.scales.v.at(value_head);
    const float both = call.modifiers.scale * call.scales.k.at(key_head);
    const bool ordinary = fabsf(both) <= kWidestScale && fabsf(both) >= 1 / kWidestScale;
    scale = ordinary || call.modifiers.scale == 0 ? both : NAN;
  }
};

}  // namespace attentile::cuda::prefill
