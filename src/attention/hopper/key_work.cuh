// A tile of keys, and which queries see them: one work item of the key-major kernels.
#pragma once

#include <cstdint>

#include "attention/hopper/key_major_inputs.cuh"
#include "attention/hopper/tile_loader.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/tile/ring.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::hopper {

// It lies in shared memory. A whole warp calls each method. Their `inputs` are KeyMajorInputs, or
// derived ones that offer other queries.
template <int kKeys, int kQueries>
struct KeyWork {
  int steps;  // query tiles; 0 marks the end of the block's work
  int item;
  int head_group;
  int query_origin;  // where the item's queries and keys begin in their tensors
  int key_origin;
  Range<int> keys;
  Range<int> seen;   // those of the keys that any query may see
  Range<int> tiles;  // the query tiles that the band lets see them
  // Blocks share their queries through the L2 cache only if they move in step. Under a causal mask,
  // works that start together do so from the last query down. A block's next work is the longer the
  // sooner it starts, so those end together, and move in step on their way up.
  bool descends;

  ATTENTILE_DEVICE void describe(const auto& inputs, int index) {
    const Geometry& geometry = inputs.geometry;
    const RowSpan rows = keys_at(inputs, index);
    const Range<int> own{rows.first, rows.first + smaller(rows.count, kKeys)};
    const Range<int> tokens = geometry.query_tokens(rows.item);
    *this = {0,
             rows.item,
             rows.head,
             tokens.begin,
             geometry.key_tokens(rows.item).begin,
             own,
             {},
             {},
             index / gridDim.x % 2 == 0};
    const Range<int64_t> band = geometry.band.queries_of(
        {own.begin, own.end}, geometry.offset_of(rows.item), tokens.size());
    if (own.empty() || band.empty()) return;
    const Range<int> queries{static_cast<int>(band.begin), static_cast<int>(band.end)};
    seen = own.intersect(geometry.band_of(rows.item, queries));
    tiles = {queries.begin / kQueries, ceil_div(queries.end, kQueries)};
    int live_tiles = 0;
    Range<int> all_seen;
    search(inputs, 0, [&](int, int, Range<int> tile_sees, int flags) {
      live_tiles += __popc(__ballot_sync(kWholeWarp, flags != 0));
      if (flags != 0) all_seen = all_seen.bounding_range(tile_sees);
    });
    seen = warp_bounding_range(all_seen);
    steps = live_tiles;
  }

  // Calls visit(head, query, flags) for each step, with the first query and the TileFlags of its
  // tile. The block has taken `steps_before` in earlier works.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_tile(const auto& inputs, uint32_t steps_before,
                                      Visit visit) const {
    search(inputs, steps_before, [&](int head, int query, Range<int>, int flags) {
      for_each_lane_with(flags != 0, [&](int lane) {
        visit(__shfl_sync(kWholeWarp, head, lane), __shfl_sync(kWholeWarp, query, lane),
              __shfl_sync(kWholeWarp, flags, lane));
      });
    });
  }

  ATTENTILE_DEVICE void write_zeros(const GlobalRows& target) const {
    if (!target.present()) return;
    constexpr int kLanesPerRow = 8;
#pragma unroll 1
    for (int key = keys.begin + lane_index() / kLanesPerRow; key < keys.end;
         key += kWarpThreads / kLanesPerRow) {
      auto* const row =
          reinterpret_cast<uint4*>(target.row<uint16_t>(item, head_group, key_origin + key));
#pragma unroll 1
      for (int i = lane_index() % kLanesPerRow; i < target.columns / 8; i += kLanesPerRow)
        row[i] = {};
    }
  }

 private:
  static constexpr int kLastBlock = kQueries / QueryBlock::kQueries - 1;

  // From a tile's first key to the item's last. The tile map may have tiles without keys.
  static ATTENTILE_DEVICE RowSpan keys_at(const KeyMajorInputs& inputs, int index) {
    // Under a causal mask the first keys are seen by the most queries.
    const TileSchedule::Tile tile = inputs.source.schedule.tile(index);
    const int first = tile.rank * kKeys;
    if (inputs.key_owners.present()) return inputs.key_owners.rows_from(tile.head, first);
    return {tile.item, tile.head, first, inputs.geometry.keys - first};
  }

  // Calls visit(head, query, seen, flags) for every 32 of the query tiles, one in each lane, with
  // the keys that the tile sees and its TileFlags, which are 0 if it sees none.
  template <typename Visit>
  ATTENTILE_DEVICE void search(const auto& inputs, uint32_t steps_before, Visit visit) const {
    const Geometry& geometry = inputs.geometry;
    inputs.offer_query_tiles(*this, steps_before, [&, visit](int head, int tile, bool offered) {
      const int query = tile * kQueries;
      Range<int> sees = seen;
      int flags = offered ? kTileLive : 0;
      if (flags != 0 && geometry.irregular()) {
        const QueryBlock* const own = inputs.blocks + inputs.block_of(item, head, query);
        sees = own[0].seen.intersect(sees).bounding_range(own[kLastBlock].seen.intersect(sees));
        flags = sees.empty()
                    ? 0
                    : geometry.tile_flags(
                          item, head, {query, smaller(query + kQueries, geometry.queries)}, sees);
      }
      visit(head, query, sees, flags);
    });
  }
};

// What else a kernel's loading warps do around each work.
struct NoChores {
  ATTENTILE_DEVICE void before_work(const auto& /*work*/) {}
  ATTENTILE_DEVICE void after_picking(const auto& /*work*/, uint32_t /*round*/) {}
  ATTENTILE_DEVICE void after_loading_keys(uint32_t /*round*/) {}
};

// For the warp that picks a block's work, whenever a loader is `nearly_done` with the last. Keys
// that no query sees get their `results` here, and never reach the other warps.
template <typename Work, int kStages, typename Chores = NoChores>
ATTENTILE_DEVICE void pick_key_work(Work (&works)[kStages], Ring<kStages>& ring,
                                    Barrier& nearly_done, const auto& inputs,
                                    hopper_tiles::Gradients results, Chores chores = {}) {
  // The other warps touch nothing in global memory until they get work.
  if (!inputs.overlaps_query_gradient) wait_for_earlier_kernels();
  uint32_t round = 0;
  for (int claims = 0;; ++claims) {
    const int index = inputs.claim(claims);
    Work& work = works[ring.acquire(round)];
    if (index >= inputs.source.schedule.size()) {
      end_work(work, ring, round);
      // Whatever follows waits only for this kernel.
      if (inputs.overlaps_query_gradient) wait_for_earlier_kernels();
      return;
    }
    work.describe(inputs, index);
    __syncwarp();
    if (work.steps > 0) {
      chores.before_work(work);
      ring.publish(round);
      chores.after_picking(work, round);
      nearly_done.wait(round++ % 2);
    } else {
      if ((results & hopper_tiles::kDK) != 0) work.write_zeros(inputs.grad_k);
      if ((results & hopper_tiles::kDV) != 0) work.write_zeros(inputs.grad_v);
      __syncwarp();
    }
  }
}

}  // namespace attentile::cuda::hopper
