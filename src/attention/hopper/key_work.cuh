// A tile of keys, and which queries see them: one work item of the key-major kernels.
#pragma once

#include <cstdint>

#include "attention/hopper/key_major_inputs.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/tile/ring.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::hopper {

// It lies in shared memory. A whole warp calls each method.
template <int kKeys, int kQueries>
struct KeyWork {
  int steps;  // query tiles; 0 marks the end of the block's work
  int item;
  int head_group;
  int query_shift;
  Range<int> keys;
  Range<int> seen;   // those of the keys that any query may see
  Range<int> tiles;  // the query tiles that the band lets see them

  ATTENTILE_DEVICE void describe(const KeyMajorInputs& inputs, int index, bool packed) {
    // Under a causal mask the first keys are seen by the most queries.
    const TileSchedule::Tile tile = inputs.source.schedule.tile(index);
    const auto [own_keys, queries, shift] =
        packed ? packed_extent(inputs, tile.rank) : dense_extent(inputs, tile.item, tile.rank);
    *this = {0, tile.item, tile.head, shift, own_keys, {}, {}};
    if (queries.empty()) return;
    seen = own_keys.intersect(inputs.geometry.band_of(tile.item, queries));
    tiles = {queries.begin / kQueries, ceil_div(queries.end, kQueries)};
    int live_tiles = 0;
    Range<int> all_seen;
    search(inputs, [&](int, int, Range<int> tile_sees, int flags) {
      live_tiles += __popc(__ballot_sync(kWholeWarp, flags != 0));
      if (flags != 0) all_seen = all_seen.bounding_range(tile_sees);
    });
    seen = warp_bounding_range(all_seen);
    steps = live_tiles;
  }

  // Calls visit(head, query, flags) for each step, with the first query and the TileFlags of its
  // tile. Packed queries are counted in rows of their tile map, as their QueryBlocks are, and lie
  // `query_shift` further on in their tensors.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_tile(const KeyMajorInputs& inputs, Visit visit) const {
    search(inputs, [&](int head, int first_tile, Range<int>, int own_flags) {
      for_each_lane_with(own_flags != 0, [&](int lane) {
        visit(head, (first_tile + lane) * kQueries, __shfl_sync(kWholeWarp, own_flags, lane));
      });
    });
  }

  ATTENTILE_DEVICE void write_zeros(const GlobalRows& target) const {
    if (!target.present()) return;
    constexpr int kLanesPerRow = 8;
#pragma unroll 1
    for (int key = keys.begin + lane_index() / kLanesPerRow; key < keys.end;
         key += kWarpThreads / kLanesPerRow) {
      auto* const row = reinterpret_cast<uint4*>(target.row<uint16_t>(item, head_group, key));
#pragma unroll 1
      for (int i = lane_index() % kLanesPerRow; i < target.columns / 8; i += kLanesPerRow)
        row[i] = {};
    }
  }

 private:
  static constexpr int kLastBlock = kQueries / QueryBlock::kQueries - 1;

  // A tile of keys, and the queries that the band lets see them.
  struct Extent {
    Range<int> keys;
    Range<int> queries;
    int shift;
  };

  static ATTENTILE_DEVICE Range<int> narrow(Range<int64_t> range, int first) {
    return {first + static_cast<int>(range.begin), first + static_cast<int>(range.end)};
  }

  static ATTENTILE_DEVICE Extent dense_extent(const KeyMajorInputs& inputs, int item, int rank) {
    const Geometry& geometry = inputs.geometry;
    const Range<int> own{rank * kKeys, smaller((rank + 1) * kKeys, geometry.keys)};
    const Range<int64_t> band =
        geometry.band.queries_of({own.begin, own.end}, geometry.offset_of(item), geometry.queries);
    return {own, narrow(band, 0), 0};
  }

  static ATTENTILE_DEVICE Extent packed_extent(const KeyMajorInputs& inputs, int rank) {
    static_assert(kPackedTileRows % kKeys == 0);
    const varlen::Sequence& owner = inputs.owners[rank / (kPackedTileRows / kKeys)];
    const Range<int> own = owner.keys.tokens_in(rank * kKeys, kKeys);
    if (own.empty()) return {};
    const int first = owner.keys.tokens.begin;
    const Range<int64_t> band = inputs.own_band.queries_of(
        {own.begin - first, own.end - first}, owner.position, owner.queries.tokens.size());
    return {own, narrow(band, owner.queries.first_row), owner.queries.shift()};
  }

  // Calls visit(head, first_tile, seen, flags) for every 32 of the query tiles. Each lane gets the
  // keys that tile first_tile + lane sees, and its TileFlags, which are 0 if it sees none.
  template <typename Visit>
  ATTENTILE_DEVICE void search(const KeyMajorInputs& inputs, Visit visit) const {
    const Geometry& geometry = inputs.geometry;
#pragma unroll 1
    for (int member = 0; member < inputs.heads_per_group; ++member) {
      const int head = head_group * inputs.heads_per_group + member;
#pragma unroll 1
      for (int first = tiles.begin; first < tiles.end; first += kWarpThreads) {
        Range<int> sees = seen;
        int flags = first + lane_index() < tiles.end ? kTileLive : 0;
        if (flags != 0 && geometry.irregular()) {
          const int query = (first + lane_index()) * kQueries;
          const QueryBlock* const own = inputs.blocks + inputs.block_of(item, head, query);
          sees = own[0].seen.intersect(sees).bounding_range(own[kLastBlock].seen.intersect(sees));
          flags = sees.empty()
                      ? 0
                      : geometry.tile_flags(
                            item, head, {query, smaller(query + kQueries, geometry.queries)}, sees);
        }
        visit(head, first, sees, flags);
      }
    }
  }
};

// For the warp that picks a block's work, whenever a loader is `nearly_done` with the last. Keys
// that no query sees get their `results` here, and never reach the other warps.
template <typename Work, int kStages>
ATTENTILE_DEVICE void pick_key_work(Work (&works)[kStages], Ring<kStages>& ring,
                                    Barrier& nearly_done, const KeyMajorInputs& inputs,
                                    hopper_tiles::Gradients results, bool packed) {
  // The other warps touch nothing in global memory until they get work.
  wait_for_earlier_kernels();
  uint32_t round = 0;
  for (int claims = 0;; ++claims) {
    const int index = inputs.source.claim(claims);
    Work& work = works[ring.acquire(round)];
    if (index >= inputs.source.schedule.size()) {
      work.steps = 0;
      ring.publish(round);
      let_next_kernel_start();
      return;
    }
    work.describe(inputs, index, packed);
    __syncwarp();
    if (work.steps > 0) {
      ring.publish(round);
      nearly_done.wait(round++ % 2);
    } else {
      if ((results & hopper_tiles::kDK) != 0) work.write_zeros(inputs.grad_k);
      if ((results & hopper_tiles::kDV) != 0) work.write_zeros(inputs.grad_v);
      __syncwarp();
    }
  }
}

}  // namespace attentile::cuda::hopper
