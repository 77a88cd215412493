// The loading side of the kernels in which a block keeps a tile of queries and streams keys and
// values past it: the forward pass and the queries' gradient.
#pragma once

#include <climits>
#include <cstdint>

#include "attention/gpu/kernel_inputs.cuh"
#include "attention/hopper/dispatch.hpp"
#include "attention/hopper/logits.cuh"
#include "attention/hopper/query_work.cuh"
#include "attention/hopper/tensor_maps.hpp"
#include "attention/hopper/tile_loader.cuh"
#include "attention/plans/hopper_tiles.hpp"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::hopper {

using hopper_tiles::kBiasStages;
using hopper_tiles::QueryMajorTiles;

struct QueryMajorInputs : KernelInputs {
  TensorMaps maps;
  WorkSource source;
  int tile_queries;

  QueryMajorInputs(const LaunchArguments& args, const HopperLaunch& launch,
                   const QueryMajorTiles& tiles)
      : KernelInputs(args),
        maps(args, kGroupRows, tiles.keys, tiles.queries()),
        source{launch.schedule, start_counter(args, launch)},
        tile_queries(launch.tile_queries) {}
};

// The tile map may have tiles without queries.
ATTENTILE_DEVICE RowSpan rows_at(const QueryMajorInputs& inputs, int index) {
  const TileSchedule& schedule = inputs.source.schedule;
  const TileSchedule::Tile tile = schedule.tile(index);
  if (inputs.query_owners.present()) {
    const int own = schedule.tiles_per_head - 1 - tile.rank;
    return inputs.query_owners.rows_from(tile.head, own * inputs.tile_queries);
  }
  const Range<int> rows =
      attentile::query_tile(tile.rank, inputs.tile_queries, inputs.geometry.queries);
  return {tile.item, tile.head, rows.begin, rows.end - rows.begin};
}

// For the warp that picks a block's work, whenever a loader is `nearly_done` with the last.
template <typename Work, int kStages>
ATTENTILE_DEVICE void pick_query_work(Work (&works)[kStages], Ring<kStages>& ring,
                                      Barrier& nearly_done, const QueryMajorInputs& inputs) {
  uint32_t round = 0;
  for (int claims = 0;; ++claims) {
    const int index = inputs.source.claim(claims);
    Work& work = works[ring.acquire(round)];
    if (index >= inputs.source.schedule.size()) return end_work(work, ring, round);
    const RowSpan rows = rows_at(inputs, index);
    if (rows.count <= 0) continue;
    work.describe(inputs.geometry, rows.item, rows.head,
                  {rows.first, rows.first + smaller(rows.count, inputs.tile_queries)});
    ring.publish(round);
    nearly_done.wait(round++ % 2);
  }
}

// Travels with a tile of keys, so that the consumers need no geometry for most tiles.
struct alignas(8) KeyHeader {
  // Besides TileFlags, a bit for every 32 queries: some of them do not see some of the keys.
  static constexpr int kFirstEdgeBit = 8;

  int first_key;
  int flags;

  // In uniform registers, with the bit of a consumer warp's own strip moved down to the first.
  ATTENTILE_DEVICE KeyHeader for_warp(int warp) const {
    const int all = warp_uniform(flags);
    constexpr int kTileFlags = (1 << kFirstEdgeBit) - 1;
    return {warp_uniform(first_key), (all & kTileFlags) | (all >> warp / 2 & ~kTileFlags)};
  }
  ATTENTILE_DEVICE bool is_edge() const { return (flags >> kFirstEdgeBit & 1) != 0; }
};

// As ring.release(item), for a converged warp that has no register to spare for its lane's index.
template <int kStages>
ATTENTILE_DEVICE void release(Ring<kStages>& ring, uint32_t item) {
  if (elect_one()) ring.release_alone(item);
}

// Four warps run ahead of the consumers, each with a ring of its own, so that none waits behind
// another: one picks the work, and the others load keys (with the bias), values and queries.
// A pipeline whose keys lie elsewhere derives from this, with its own Work, Header and loaders.
template <const auto& kList, int kIndex, Pass kPass,
          template <int, int> typename WorkOf = QueryWork, typename HeaderType = KeyHeader>
struct QueryMajorPipeline {
  static constexpr QueryMajorTiles kTiles = kList[kIndex];
  static constexpr bool kModified = (kTiles.score_features & hopper_tiles::kScales) != 0;
  static constexpr bool kDrops = (kTiles.score_features & hopper_tiles::kDropout) != 0;
  // The backward kernels have no shared memory left for these.
  static constexpr bool kHashesKeys = kDrops && kPass == Pass::forward;
  static constexpr bool kBiased = (kTiles.score_features & hopper_tiles::kAddsBias) != 0;
  static constexpr bool kNonlinear =
      (kTiles.score_features & hopper_tiles::kSoftcapAndDropout) != 0;
  static constexpr int kGroups = kTiles.groups;
  static constexpr int kQueries = kTiles.queries();
  static constexpr int kKeys = kTiles.keys;
  static constexpr int kKeyFeatures = kTiles.key_features;
  static constexpr int kValueFeatures = kTiles.value_features;
  static constexpr int kWorkStages = kTiles.work_stages;
  static constexpr int kRowStages = kTiles.row_stages;
  // Results then leave through the slot of their queries, and the kernel brings its own row warp.
  static constexpr bool kStagesResults = kRowStages > 1;
  static constexpr int kRowWarp = 3;
  using Work = WorkOf<kGroups, kKeys>;
  using Header = HeaderType;
  using Roles = WarpRoles<kGroups>;
  using QueryTile = SharedTile<kGroupRows, kKeyFeatures>;
  using GradientTile = SharedTile<kGroupRows, kValueFeatures>;
  using Scores = Accumulator<kKeys>;

  QueryTile queries[kRowStages * kGroups];
  SharedTile<kKeys, kKeyFeatures> keys[kTiles.key_stages];
  SharedTile<kKeys, kValueFeatures> values[kTiles.value_stages];
  Slots<GradientTile, kPass == Pass::backward ? kGroups : 0> grad_out;
  Slots<BiasTile<kQueries, kKeys>, kBiased ? kBiasStages : 0> biases;
  // They are read after their keys' slot is released, and written before it is acquired.
  Slots<DropoutKeys<kKeys>, kHashesKeys ? 2 * kTiles.key_stages : 0> key_hashes;
  Work works[kWorkStages];
  Header headers[kTiles.key_stages];
  Ring<kRowStages> row_rings[kGroups];
  Ring<kTiles.key_stages> key_ring;
  Ring<kTiles.value_stages> value_ring;
  Ring<kBiasStages> bias_ring;
  Ring<kWorkStages> work_ring;
  Barrier nearly_done;  // the key loader asks for the next work
  Barrier keys_landed;
  Barrier values_landed;

  ATTENTILE_DEVICE void init() {
    for (auto& ring : row_rings) ring.init(1, kGroupWarps);
    key_ring.init(1, Roles::kConsumerWarps);
    value_ring.init(1, Roles::kConsumerWarps);
    bias_ring.init(1, Roles::kConsumerWarps);
    work_ring.init(1, Roles::kConsumerWarps + 3);
    nearly_done.init(1);
    keys_landed.init(1);
    values_landed.init(1);
  }

  ATTENTILE_DEVICE void load(const QueryMajorInputs& inputs, int warp) {
    if (warp == 0) {
      pick_query_work(works, work_ring, nearly_done, inputs);
    } else if (warp == 1) {
      load_keys(inputs);
    } else if (warp == 2) {
      load_values(inputs);
    } else if (!kStagesResults && elect_one()) {
      load_rows(inputs);
    }
  }

  ATTENTILE_DEVICE QueryTile& query_tile(uint32_t round, int group) {
    return queries[round % kRowStages * kGroups + group];
  }

  ATTENTILE_DEVICE auto& dropout_keys(uint32_t step) {
    return key_hashes[step % (2 * kTiles.key_stages)];
  }

  ATTENTILE_DEVICE auto& result_tile(uint32_t round, int group) {
    static_assert(kValueFeatures <= kKeyFeatures);
    return reinterpret_cast<SharedTile<kGroupRows, kValueFeatures>&>(query_tile(round, group));
  }

  // For a consumer that has waited for a tile's keys and has no use for them. A slot must be full
  // before it is released, or the release could count for the tile before.
  ATTENTILE_DEVICE void pass_over(uint32_t step, uint32_t& bias_step) {
    if (kBiased && (warp_uniform(headers[key_ring.slot(step)].flags) & kTileBiased) != 0) {
      bias_ring.wait(bias_step);
      release(bias_ring, bias_step++);
    }
    value_ring.wait(step);
    release(key_ring, step);
    release(value_ring, step);
  }

  // For the consumers: turns scaled scores into logits, in the general tier.
  template <typename Element>
  ATTENTILE_DEVICE void modify(Scores& scores, SoftcapTile<kKeys>& softcap,
                               const QueryMajorInputs& inputs, const Work& work,
                               const KeyHeader& header, int group, uint32_t& bias_step) {
    if constexpr (kNonlinear) softcap.apply(scores, inputs.modifiers);
    if constexpr (kBiased) {
      if ((header.flags & kTileBiased) != 0) {
        biases[bias_ring.wait(bias_step)].template add_to<Element, false>(
            scores, group * kGroupRows, inputs.modifiers);
        scores.pin_all();
        __syncwarp();
        bias_ring.release(bias_step++);
      }
    }
    apply_alibi<false>(scores, inputs.modifiers, inputs.geometry,
                       {work.item, work.head, work.rows_of(group).first, header.first_key});
  }

  // For the consumers, on an edge tile.
  static ATTENTILE_DEVICE ShownKeys<kKeys> shown_keys(const Geometry& geometry, const Work& work,
                                                      const KeyHeader& header, int group) {
    ShownKeys<kKeys> shown;
    shown.find(work.visible[group * kGroupRows + shown.own_row()],
               (header.flags & kTileMasked) != 0, geometry,
               {work.item, work.head, work.rows_of(group).first, header.first_key});
    return shown;
  }

 protected:
  static ATTENTILE_DEVICE KeyHeader header_of(const Work& work, int first_key, int flags) {
    const bool edge = !work.common[lane_index() % Work::kStrips].covers(first_key, kKeys) ||
                      (flags & kTileMasked) != 0;
    const unsigned edges = __ballot_sync(kWholeWarp, edge) & ((1 << Work::kStrips) - 1);
    return {first_key, flags | static_cast<int>(edges << KeyHeader::kFirstEdgeBit)};
  }

  static ATTENTILE_DEVICE const PageTable* pages_of(const QueryMajorInputs& inputs) {
    return kPass == Pass::forward ? &inputs.geometry.pages : nullptr;
  }

  ATTENTILE_DEVICE void load_keys(const QueryMajorInputs& inputs) {
    // Claiming work any earlier than this would unbalance the end of the grid.
    constexpr int kTilesOfNotice = 3;
    TileLoader loader(inputs.maps.k, inputs.geometry.keys, keys_landed, pages_of(inputs));
    uint32_t step = 0;
    uint32_t bias_step = 0;
    follow_work(works, work_ring, [&](const Work& work, uint32_t) {
      const int head = work.head / inputs.heads_per_key_head;
      const uint32_t notice_step = step + larger(work.steps - kTilesOfNotice, 0);
      work.for_each_tile(inputs.geometry, [&](int first_key, int flags) {
        if (step == notice_step && lane_index() == 0) nearly_done.arrive();
        const KeyHeader header = header_of(work, first_key, flags);
        if constexpr (kHashesKeys) dropout_keys(step).fill(first_key);
        const int slot = key_ring.acquire(step);
        headers[slot] = header;
        // Going forward, a hidden key's score is replaced, so its garbage does no harm.
        loader.load(keys[slot], key_ring, step++, {work.item, head, first_key, kKeys},
                    kPass == Pass::forward ? Range<int>{0, INT_MAX} : work.trusted,
                    work.key_origin);
        if constexpr (kBiased) {
          if ((flags & kTileBiased) == 0) return;
          auto& tile = biases[bias_ring.acquire(bias_step)];
          if (elect_one())
            tile.load(inputs.maps.bias, inputs.modifiers, work.rows_of(0), first_key, bias_ring,
                      bias_step);
          ++bias_step;
        }
      });
    });
  }

  ATTENTILE_DEVICE void load_values(const QueryMajorInputs& inputs) {
    TileLoader loader(inputs.maps.v, inputs.geometry.keys, values_landed, pages_of(inputs));
    uint32_t step = 0;
    follow_work(works, work_ring, [&](const Work& work, uint32_t) {
      const int head = work.head / inputs.heads_per_value_head;
      work.for_each_tile(inputs.geometry, [&](int first_key, int) {
        auto& tile = values[value_ring.acquire(step)];
        loader.load(tile, value_ring, step++, {work.item, head, first_key, kKeys}, work.trusted,
                    work.key_origin);
      });
    });
  }

  ATTENTILE_DEVICE void load_rows(const QueryMajorInputs& inputs) {
    for (uint32_t round = 0;; ++round) {
      const Work& work = works[work_ring.wait(round)];
      if (work.steps == 0) return;
        // The slots come free only at the last moment, so the rows should be waiting in L2 by then.
#pragma unroll 1
      for (int group = 0; round > 0 && group < kGroups; ++group) {
        QueryTile::prefetch(inputs.maps.q, work.tokens_of(group));
        if constexpr (kPass == Pass::backward)
          GradientTile::prefetch(inputs.maps.grad_out, work.tokens_of(group));
      }
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        constexpr int kBytes =
            sizeof(QueryTile) + (kPass == Pass::backward ? sizeof(GradientTile) : 0);
        row_rings[group].acquire(round);
        Barrier& done = row_rings[group].expect(round, kBytes);
        queries[group].load(inputs.maps.q, work.tokens_of(group), done);
        if constexpr (kPass == Pass::backward) {
          grad_out[group].load(inputs.maps.grad_out, work.tokens_of(group), done);
        }
      }
      work_ring.release_alone(round);
    }
  }
};

}  // namespace attentile::cuda::hopper
