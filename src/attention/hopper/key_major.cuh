// The loading side of the backward kernel in which a block keeps a tile of keys and values, and
// streams past it the queries that see them, from every query head of a group.
#pragma once

#include <cstdint>

#include "attention/hopper/key_major_inputs.cuh"
#include "attention/hopper/logits.cuh"
#include "attention/hopper/tile_loader.cuh"
#include "attention/plans/hopper_tiles.hpp"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/parked_tile.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::hopper {

using hopper_tiles::kBiasStages;
using hopper_tiles::kGroupRows;

// Travels with a tile of queries.
struct alignas(16) QueryHeader {
  int head;
  int first_query;
  int first_block;
  int flags;  // TileFlags
};

template <int kIndex>
struct KeyMajorPipeline {
  static constexpr KeyMajorTiles kTiles = hopper_tiles::kKeyMajorTiles[kIndex];
  static constexpr bool kModified = kTiles.score_features != hopper_tiles::kPlain;
  static constexpr bool kBiased = (kTiles.score_features & hopper_tiles::kAddsBias) != 0;
  static constexpr bool kNonlinear =
      (kTiles.score_features & hopper_tiles::kSoftcapAndDropout) != 0;
  static constexpr bool kDQ = (kTiles.results & hopper_tiles::kDQ) != 0;
  static constexpr bool kDK = (kTiles.results & hopper_tiles::kDK) != 0;
  static constexpr bool kDV = (kTiles.results & hopper_tiles::kDV) != 0;
  static constexpr int kKeys = kTiles.keys();
  static constexpr int kQueries = kTiles.queries;
  static constexpr int kFeatures = kTiles.features;
  static constexpr int kBlocks = kQueries / QueryBlock::kQueries;
  using Roles = WarpRoles<KeyMajorTiles::kGroups>;
  using KeyTile = SharedTile<kKeys, kFeatures>;
  using QueryTile = SharedTile<kQueries, kFeatures>;

  struct Work {
    int steps;  // query tiles; 0 marks the end of the block's work
    int item;
    int head_group;
    int query_shift;
    Range<int> keys;
    Range<int> seen;   // those of the keys that any query may see
    Range<int> tiles;  // the query tiles that the band lets see them
  };

  KeyTile keys[kTiles.key_stages];
  QueryTile queries[kTiles.query_stages];
  QueryTile grad_out[kTiles.gradient_stages];
  Slots<KeyTile, kDK ? 1 : 0> values;
  Slots<SharedTile<kKeys, kQueries>, kDQ ? 2 : 0> grad_scores;
  Slots<ParkedTile, kDQ ? 2 : 0> outgoing;
  Slots<ParkedTile, kTiles.splits_roles() ? 2 : 0> weights;
  Slots<BiasTile<kQueries, kKeys>, kBiased ? kBiasStages : 0> biases;
  QueryBlock blocks[kTiles.query_stages][kBlocks];  // these travel with the queries too
  QueryHeader headers[kTiles.query_stages];
  Work works[2];
  Ring<kTiles.key_stages> key_ring;
  Ring<1> value_ring;
  Ring<kTiles.query_stages> query_ring;
  Ring<kTiles.gradient_stages> grad_out_ring;
  Ring<kBiasStages> bias_ring;
  Ring<2> exchange_ring;  // for grad_scores or weights
  Ring<2> work_ring;
  Barrier nearly_done;  // the query loader asks for the next work
  Barrier keys_landed;
  Barrier values_landed;

  ATTENTILE_DEVICE void init() {
    constexpr int kConsumers = Roles::kConsumerWarps;
    constexpr int kInRole = kTiles.splits_roles() ? kGroupWarps : kConsumers;
    key_ring.init(1, kInRole);
    value_ring.init(1, kInRole);
    query_ring.init(1, kConsumers);
    grad_out_ring.init(1, kConsumers);
    bias_ring.init(1, kConsumers);
    exchange_ring.init(kInRole, kInRole);
    work_ring.init(1, kConsumers + 2);
    nearly_done.init(1);
    keys_landed.init(1);
    values_landed.init(1);
  }

  ATTENTILE_DEVICE void load(const KeyMajorInputs& inputs, int warp) {
    if (warp == 0) {
      // The other warps touch nothing in global memory until they get work.
      wait_for_earlier_kernels();
      pick_work(inputs);
    } else if (warp == 1) {
      load_keys_and_values(inputs);
    } else if (warp == 2) {
      load_queries(inputs);
    }
  }

 private:
  // Calls visit(head, first_tile, seen, flags) for every 32 of the work's query tiles. Each lane
  // gets the keys that tile first_tile + lane sees, and its TileFlags, which are 0 if it sees none.
  template <typename Visit>
  static ATTENTILE_DEVICE void search(const KeyMajorInputs& inputs, const Work& work, Visit visit) {
    const Geometry& geometry = inputs.geometry;
#pragma unroll 1
    for (int member = 0; member < inputs.heads_per_group; ++member) {
      const int head = work.head_group * inputs.heads_per_group + member;
#pragma unroll 1
      for (int first = work.tiles.begin; first < work.tiles.end; first += kWarpThreads) {
        Range<int> seen = work.seen;
        int flags = first + lane_index() < work.tiles.end ? kTileLive : 0;
        if (flags != 0 && geometry.irregular()) {
          const int query = (first + lane_index()) * kQueries;
          const QueryBlock* const own = inputs.blocks + inputs.block_of(work.item, head, query);
          seen = own[0].seen.intersect(seen).bounding_range(own[kBlocks - 1].seen.intersect(seen));
          flags = seen.empty() ? 0
                               : geometry.tile_flags(
                                     work.item, head,
                                     {query, smaller(query + kQueries, geometry.queries)}, seen);
        }
        visit(head, first, seen, flags);
      }
    }
  }

  // A tile of keys, and the queries that the band lets see them. Packed queries are counted in rows
  // of their tile map, as their QueryBlocks are, and lie `shift` further on in their tensors.
  struct Extent {
    Range<int> keys;
    Range<int> queries;
    int shift;
  };

  static ATTENTILE_DEVICE Extent extent_of(const KeyMajorInputs& inputs, int item, int rank) {
    const auto narrow = [](Range<int64_t> range, int first) {
      return Range<int>{first + static_cast<int>(range.begin), first + static_cast<int>(range.end)};
    };
    if constexpr (kTiles.packed) {
      static_assert(kKeys == kPackedTileRows);
      const varlen::Sequence& owner = inputs.owners[rank];
      const Range<int> keys = owner.keys.tokens_in(rank * kKeys, kKeys);
      if (keys.empty()) return {};
      const int first = owner.keys.tokens.begin;
      const Range<int64_t> band = inputs.own_band.queries_of(
          {keys.begin - first, keys.end - first}, owner.position, owner.queries.tokens.size());
      return {keys, narrow(band, owner.queries.first_row), owner.queries.shift()};
    } else {
      const Geometry& geometry = inputs.geometry;
      const Range<int> keys{rank * kKeys, smaller((rank + 1) * kKeys, geometry.keys)};
      const Range<int64_t> band = geometry.band.queries_of(
          {keys.begin, keys.end}, geometry.offset_of(item), geometry.queries);
      return {keys, narrow(band, 0), 0};
    }
  }

  static ATTENTILE_DEVICE void describe(Work& work, const KeyMajorInputs& inputs, int index) {
    const Geometry& geometry = inputs.geometry;
    // Under a causal mask the first keys are seen by the most queries.
    const TileSchedule::Tile tile = inputs.source.schedule.tile(index);
    const int item = tile.item;
    const auto [keys, queries, shift] = extent_of(inputs, item, tile.rank);
    work = {0, item, tile.head, shift, keys, {}, {}};
    if (queries.empty()) return;
    work.seen = keys.intersect(geometry.band_of(item, queries));
    work.tiles = {queries.begin / kQueries, ceil_div(queries.end, kQueries)};
    int steps = 0;
    Range<int> all_seen;
    search(inputs, work, [&](int, int, Range<int> seen, int flags) {
      steps += __popc(__ballot_sync(kWholeWarp, flags != 0));
      if (flags != 0) all_seen = all_seen.bounding_range(seen);
    });
    work.seen = warp_bounding_range(all_seen);
    work.steps = steps;
  }

  static ATTENTILE_DEVICE void write_zeros(const GlobalRows& target, const Work& work) {
    if (!target.present()) return;
    constexpr int kLanesPerRow = 8;
#pragma unroll 1
    for (int key = work.keys.begin + lane_index() / kLanesPerRow; key < work.keys.end;
         key += kWarpThreads / kLanesPerRow) {
      auto* const row =
          reinterpret_cast<uint4*>(target.row<uint16_t>(work.item, work.head_group, key));
#pragma unroll 1
      for (int i = lane_index() % kLanesPerRow; i < target.columns / 8; i += kLanesPerRow)
        row[i] = {};
    }
  }

  // Keys that no query sees get their gradients here, and never reach the other warps.
  ATTENTILE_DEVICE void pick_work(const KeyMajorInputs& inputs) {
    uint32_t round = 0;
    for (int claims = 0;; ++claims) {
      const int index = inputs.source.claim(claims);
      Work& work = works[work_ring.acquire(round)];
      if (index >= inputs.source.schedule.size()) {
        work.steps = 0;
        work_ring.publish(round);
        let_next_kernel_start();
        return;
      }
      describe(work, inputs, index);
      __syncwarp();
      if (work.steps > 0) {
        work_ring.publish(round);
        nearly_done.wait(round++ % 2);
      } else {
        if constexpr (kDK) write_zeros(inputs.grad_k, work);
        if constexpr (kDV) write_zeros(inputs.grad_v, work);
        __syncwarp();
      }
    }
  }

  ATTENTILE_DEVICE void load_queries(const KeyMajorInputs& inputs) {
    // Claiming work any earlier than this would unbalance the end of the grid.
    constexpr int kStepsOfNotice = 2;
    uint32_t step = 0;
    uint32_t bias_step = 0;
    follow_work(works, work_ring, [&](const Work& work, uint32_t) {
      const uint32_t notice_step = step + larger(work.steps - kStepsOfNotice, 0);
      search(inputs, work, [&](int head, int first_tile, Range<int>, int own_flags) {
        for_each_lane_with(own_flags != 0, [&](int lane) {
          const int query = (first_tile + lane) * kQueries;
          const int flags = __shfl_sync(kWholeWarp, own_flags, lane);
          if (elect_one()) {
            if (step == notice_step) nearly_done.arrive();
            load_query_tile(inputs, work,
                            {head, kTiles.packed ? query + work.query_shift : query,
                             inputs.block_of(work.item, head, query), flags},
                            step, bias_step);
          }
          ++step;
          bias_step += (flags & kTileBiased) != 0;
        });
      });
    });
  }

  ATTENTILE_DEVICE void load_query_tile(const KeyMajorInputs& inputs, const Work& work,
                                        const QueryHeader& header, uint32_t step,
                                        uint32_t bias_step) {
    const RowSpan rows{work.item, header.head, header.first_query, kQueries};
    if constexpr (kTiles.splits_roles()) {
      // The slots come free too late for a trip to memory.
      QueryTile::prefetch(inputs.maps.q, rows);
      QueryTile::prefetch(inputs.maps.grad_out, rows);
    }
    const int slot = query_ring.acquire(step);
    headers[slot] = header;
    Barrier& done = query_ring.expect(step, sizeof(QueryTile) + sizeof(blocks[0]));
    copy_bytes(blocks[slot], inputs.blocks + header.first_block, sizeof(blocks[0]), done);
    queries[slot].load(inputs.maps.q, rows, done);
    QueryTile& gradient = grad_out[grad_out_ring.acquire(step)];
    gradient.load(inputs.maps.grad_out, rows, grad_out_ring.expect(step, sizeof(QueryTile)));
    if constexpr (kBiased) {
      if ((header.flags & kTileBiased) == 0) return;
      biases[bias_ring.acquire(bias_step)].load(inputs.maps.bias, inputs.modifiers, rows,
                                                work.keys.begin, bias_ring, bias_step);
    }
  }

  ATTENTILE_DEVICE void load_keys_and_values(const KeyMajorInputs& inputs) {
    TileLoader key_loader(inputs.maps.k, inputs.geometry.keys, keys_landed);
    TileLoader value_loader(inputs.maps.v, inputs.geometry.keys, values_landed);
    follow_work(works, work_ring, [&](const Work& work, uint32_t round) {
      const auto rows = [&](int groups_per_head) {
        return RowSpan{work.item, work.head_group / groups_per_head, work.keys.begin, kKeys};
      };
      const RowSpan key_rows = rows(inputs.groups_per_key_head);
      const RowSpan value_rows = rows(inputs.groups_per_value_head);
      // The slots may come free only at the last moment, so the rows should be waiting in L2.
      if (elect_one()) {
        KeyTile::prefetch(inputs.maps.k, key_rows);
        if (kDK) KeyTile::prefetch(inputs.maps.v, value_rows);
      }
      key_loader.load(keys[key_ring.acquire(round)], key_ring, round, key_rows, work.seen);
      if constexpr (kDK)
        value_loader.load(values[value_ring.acquire(round)], value_ring, round, value_rows,
                          work.seen);
    });
  }
};

}  // namespace attentile::cuda::hopper
