// A tile of queries, and which keys they see: one work item of the query-major kernels.
#pragma once

#include <climits>

#include "attention/geometry.hpp"
#include "attention/plans/hopper_tiles.hpp"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::hopper {

using hopper_tiles::kGroupRows;

// It lies in shared memory. A whole warp calls each method but rows_of and tokens_of.
template <int kGroups, int kKeys>
struct QueryWork {
  static constexpr int kQueries = kGroups * kGroupRows;
  static constexpr int kStrips = kQueries / kWarpThreads;

  // Key tiles: at least one, even if no query sees a key. 0 marks the end of the block's work.
  int steps;
  int item;
  int head;
  int key_origin;      // where the item's keys begin in their tensors
  Range<int> queries;  // counted from the item's first, as its keys are
  Range<int> tokens;   // the same rows, as they lie in the tensors
  Range<int> keys;     // tiles start at the first of these
  Range<int> trusted;  // other keys may be garbage
  // A warpgroup sees nothing in the tiles before and after these. Never empty.
  alignas(8) Range<int> own_tiles[kGroups];
  Range<int> common[kStrips];  // what all queries of a strip of 32 see
  Range<int> visible[kQueries];

  ATTENTILE_DEVICE RowSpan rows_of(int group) const {
    const int first = queries.begin + group * kGroupRows;
    return {item, head, first, queries.end - first};
  }

  ATTENTILE_DEVICE RowSpan tokens_of(int group) const {
    const int first = tokens.begin + group * kGroupRows;
    return {item, head, first, tokens.end - first};
  }

  ATTENTILE_DEVICE void describe(const Geometry& geometry, int of_item, int of_head,
                                 Range<int> rows) {
    item = of_item;
    head = of_head;
    queries = rows;
    const int origin = geometry.query_tokens(of_item).begin;
    tokens = {origin + rows.begin, origin + rows.end};
    key_origin = geometry.key_tokens(of_item).begin;
    // Read anew, or all that follows from it would be kept in registers, of which loaders have few.
    const int lane = fresh_thread_index() % kWarpThreads;
    Range<int> bounds = describe_band(geometry, of_item, rows, lane);
    if (geometry.irregular()) bounds = narrow_rows(geometry, lane);
    Range<int> seen = warp_bounding_range(bounds);
    if (geometry.irregular()) trusted = seen;
    // The copy engine wants the bias's columns aligned, and whole cells skip best.
    if (geometry.aligned()) seen.begin -= seen.begin % Scan::kCell;
    keys = seen;

    int tiles = larger(ceil_div(seen.size(), kKeys), 1);
    Range<int> own{larger(bounds.begin - seen.begin, 0) / kKeys,
                   ceil_div(larger(bounds.end - seen.begin, 0), kKeys)};
    if (geometry.scanned()) {
      tiles = 0;
      own = {};
      for_each_tile(geometry, [&](int first_key, int) {
        ++tiles;
        own.begin += first_key + kKeys <= bounds.begin;
        own.end += first_key < bounds.end;
      });
    }
    steps = tiles;
    own.begin = smaller(own.begin, tiles - 1);
    if (lane < kGroups) own_tiles[lane] = {own.begin, larger(own.end, own.begin + 1)};
  }

  // Calls visit(first_key, flags) for each tile that neither the mask nor the bias hides. If there
  // is none, it visits one outside the tensor, which arrives as zeros.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_tile(const Geometry& geometry, Visit visit) const {
    bool none = true;
#pragma unroll 1
    for (int chunk = keys.begin; chunk < keys.end || none; chunk += kWarpThreads * kKeys) {
      const int first = chunk + static_cast<int>(fresh_thread_index() % kWarpThreads) * kKeys;
      const int flags =
          first < keys.end
              ? geometry.tile_flags(item, head, queries, {first, smaller(first + kKeys, keys.end)})
              : 0;
      unsigned live = __ballot_sync(kWholeWarp, flags != 0);
      if (chunk >= keys.end) {
        chunk = geometry.keys + 1;
        live = 1;
      }
#pragma unroll 1
      for (; live != 0; live &= live - 1) {
        const int lane = __ffs(live) - 1;
        visit(chunk + lane * kKeys, __shfl_sync(kWholeWarp, flags, lane));
        none = false;
      }
    }
  }

 private:
  // Both of these fill `visible` and `common`, and give lane g the bounding range of warpgroup g's
  // keys and the other lanes an empty one. This closed form matters because the whole block waits
  // for its first work, and a lone warp is slow.
  ATTENTILE_DEVICE Range<int> describe_band(const Geometry& geometry, int of_item, Range<int> rows,
                                            int lane) {
    const int64_t position = geometry.offset_of(of_item) + rows.begin;
    const int key_count = geometry.key_tokens(of_item).size();
    const auto near = [&](int64_t key) {
      return static_cast<int>(clamped<int64_t>(key, -kQueries, key_count));
    };
    const int begin = near(position - geometry.band.left);
    const int end = near(position + geometry.band.right + 1);
    // From the first key of one row to the last of another.
    const auto span = [&](int from_row, int to_row) {
      return Range<int>{clamped(begin + from_row, 0, key_count),
                        clamped(end + to_row, 0, key_count)};
    };
    const auto last_row = [&](int first, int count) {
      return smaller(first + count, rows.end - rows.begin) - 1;
    };
#pragma unroll
    for (int first = 0; first < kQueries; first += kWarpThreads)
      visible[first + lane] = span(first + lane, first + lane);
    const int strip_row = lane * kWarpThreads;
    if (lane < kStrips) common[lane] = span(last_row(strip_row, kWarpThreads), strip_row);
    trusted = geometry.band_of(of_item, {0, geometry.query_tokens(of_item).size()});
    const int group_row = lane * kGroupRows;
    const Range<int> bounds = span(group_row, last_row(group_row, kGroupRows));
    return group_row >= rows.end - rows.begin || bounds.empty() ? Range<int>{} : bounds;
  }

  ATTENTILE_DEVICE Range<int> narrow_rows(const Geometry& geometry, int lane) {
    const auto narrow = [&](const auto& source, auto read) {
      if (!source.present()) return;
      const auto* const first = &source.at(item, head, queries.begin);
      const int last_row = queries.size() - 1;
      // Several loads at once, or their latencies would add up.
      constexpr int kBatch = kStrips % 4 == 0 ? 4 : 2;
#pragma unroll 1
      for (int row = lane; row <= last_row; row += kBatch * kWarpThreads) {
        Range<int> ranges[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          ranges[i] = read(first + smaller(row + i * kWarpThreads, last_row) * source.strides.row);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          Range<int>& own = visible[row + i * kWarpThreads];
          own = own.intersect(ranges[i]);
          if (own.empty()) own = {};
        }
      }
    };
    narrow(geometry.key_ranges, [&](const int32_t* at) {
      return Range<int>{at[0], at[geometry.key_ranges.column]};
    });
    for (const Scan* scan : {&geometry.mask, &geometry.bias})
      narrow(scan->bounding_ranges, [](const Range<int>* at) { return *at; });

    Range<int> bounds;
#pragma unroll 1
    for (int strip = 0; strip * kWarpThreads < queries.size(); ++strip) {
      const int row = strip * kWarpThreads + lane;
      const Range<int> own = visible[row];
      // A row past the last query is never stored, so it need not be masked either.
      common[strip] = warp_intersection(row < queries.size() ? own : Range<int>{0, INT_MAX});
      const Range<int> of_strip = warp_bounding_range(row < queries.size() ? own : Range<int>{});
      if (strip * kWarpThreads / kGroupRows == lane) bounds = bounds.bounding_range(of_strip);
    }
    return bounds;
  }
};

}  // namespace attentile::cuda::hopper
