// The loading side of the backward kernel in which a block keeps a tile of keys and values, and
// streams past it the queries that see them, from every query head of a group.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/hopper/key_work.cuh"
#include "attention/hopper/logits.cuh"
#include "attention/hopper/tile_loader.cuh"
#include "attention/plans/hopper_tiles.hpp"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/parked_tile.cuh"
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

// The rows of two neighbouring queries, which one load fetches.
struct alignas(16) DropoutPair {
  DropoutRow<uint32_t> of[2];
};

// The inputs say which queries see a tile of keys, and the roles how many consumers there are.
template <int kIndex, const auto& kList = hopper_tiles::kKeyMajorTiles,
          typename InputsType = KeyMajorInputs,
          typename RolesType = WarpRoles<KeyMajorTiles::kGroups>>
struct KeyMajorPipeline {
  static constexpr KeyMajorTiles kTiles = kList[kIndex];
  static constexpr bool kModified = kTiles.score_features != hopper_tiles::kPlain;
  static constexpr bool kBiased = (kTiles.score_features & hopper_tiles::kAddsBias) != 0;
  static constexpr bool kNonlinear =
      (kTiles.score_features & hopper_tiles::kSoftcapAndDropout) != 0;
  static constexpr bool kDQ = (kTiles.results & hopper_tiles::kDQ) != 0;
  static constexpr int kGroups = RolesType::kConsumerWarps / kGroupWarps;
  static constexpr int kKeys = kTiles.keys() * kGroups / KeyMajorTiles::kGroups;
  static constexpr int kQueries = kTiles.queries;
  static constexpr int kFeatures = kTiles.features;
  static constexpr int kBlocks = kQueries / QueryBlock::kQueries;
  static constexpr bool kLoadsDropoutRows = kNonlinear && !kTiles.splits_roles();
  // Where shared memory is full, dropout's rows take the place of each block's ranges of keys. The
  // few tiles that need those read them from global memory.
  static constexpr bool kRowsReplaceRanges = kLoadsDropoutRows && kDQ && kFeatures > kPanelColumns;
  using Roles = RolesType;
  using KeyTile = SharedTile<kKeys, kFeatures>;
  using QueryTile = SharedTile<kQueries, kFeatures>;
  using ValueTile = SharedTile<kKeys, kTiles.value_features>;
  using GradientTile = SharedTile<kQueries, kTiles.value_features>;
  using Inputs = InputsType;
  using Work = KeyWork<kKeys, kQueries>;

  KeyTile keys[kTiles.key_stages];
  QueryTile queries[kTiles.query_stages];
  GradientTile grad_out[kTiles.gradient_stages];
  ValueTile values[1];
  Slots<SharedTile<kKeys, kQueries>, kDQ ? 2 : 0> grad_scores;
  Slots<ParkedTile, kDQ ? 2 : 0> outgoing;
  Slots<ParkedTile, kTiles.splits_roles() ? 2 : 0> weights;
  Slots<BiasTile<kQueries, kKeys>, kBiased ? kBiasStages : 0> biases;
  QueryBlock blocks[kTiles.query_stages][kBlocks];  // these travel with the queries too
  Slots<DropoutPair[kQueries / 2],
        kLoadsDropoutRows && !kRowsReplaceRanges ? kTiles.query_stages : 0>
      dropout;
  QueryHeader headers[kTiles.query_stages];
  Work works[2];
  Ring<kTiles.key_stages> key_ring;
  Ring<1> value_ring;
  Ring<kTiles.query_stages> query_ring;
  Ring<kTiles.gradient_stages> grad_out_ring;
  Ring<kBiasStages> bias_ring;
  Ring<2> exchange_ring;  // for `outgoing` or `weights`
  Ring<2> work_ring;
  Barrier nearly_done;                  // the query loader asks for the next work
  volatile uint32_t nearly_done_works;  // how often it has, for warps that cannot afford to wait
  Barrier keys_landed;
  Barrier values_landed;

  ATTENTILE_DEVICE void init() {
    constexpr int kConsumers = Roles::kConsumerWarps;
    constexpr int kInRole = kTiles.splits_roles() ? kGroupWarps : kConsumers;
    key_ring.init(1, kInRole);
    value_ring.init(1, kInRole);
    query_ring.init(1, kConsumers + kDQ);
    grad_out_ring.init(1, kConsumers);
    bias_ring.init(1, kConsumers);
    exchange_ring.init(kGroupWarps, kDQ ? 1 : kGroupWarps);
    work_ring.init(1, kConsumers + 2 + kDQ);
    nearly_done.init(1);
    nearly_done_works = 0;
    keys_landed.init(1);
    values_landed.init(1);
  }

  // Each group computes a half of a step's dQ: one of two QueryBlocks, or else one of two panels.
  static ATTENTILE_DEVICE int summed_block(int group) { return kBlocks > 1 ? group : 0; }
  static ATTENTILE_DEVICE int summed_panel(int group) { return kBlocks > 1 ? 0 : group; }

  ATTENTILE_DEVICE DropoutPair* dropout_rows(int slot) {
    if constexpr (kRowsReplaceRanges) {
      return reinterpret_cast<DropoutPair*>(blocks[slot][0].key_begin);
    } else {
      return dropout[slot];
    }
  }

  template <typename Chores = NoChores>
  ATTENTILE_DEVICE void load(const Inputs& inputs, int warp, Chores chores = {}) {
    if (warp == 0) {
      pick_key_work(works, work_ring, nearly_done, inputs, kTiles.results, chores);
    } else if (warp == 1) {
      load_keys_and_values(inputs, chores);
    } else if (warp == 2) {
      load_queries(inputs);
    }
  }

 private:
  ATTENTILE_DEVICE void load_queries(const Inputs& inputs) {
    uint32_t step = 0;
    uint32_t bias_step = 0;
    follow_work(works, work_ring, [&](const Work& work, uint32_t round) {
      const uint32_t notice_step = step + larger(work.steps - Inputs::kStepsOfNotice, 0);
      work.for_each_tile(inputs, step, [&](int head, int query, int flags) {
        if (elect_one()) {
          if (step == notice_step) {
            nearly_done_works = round + 1;
            nearly_done.arrive();
          }
          load_query_tile(inputs, work,
                          {head, query, inputs.block_of(work.item, head, query), flags}, step,
                          bias_step);
        }
        ++step;
        bias_step += (flags & kTileBiased) != 0;
      });
    });
  }

  ATTENTILE_DEVICE void load_query_tile(const KeyMajorInputs& inputs, const Work& work,
                                        const QueryHeader& header, uint32_t step,
                                        uint32_t bias_step) {
    const RowSpan rows{work.item, header.head, work.query_origin + header.first_query, kQueries};
    if constexpr (kTiles.splits_roles() && kTiles.query_stages == 2) {
      // The slots come free too late for a trip to memory.
      QueryTile::prefetch(inputs.maps.q, rows);
      GradientTile::prefetch(inputs.maps.grad_out, rows);
    }
    const int slot = query_ring.acquire(step);
    headers[slot] = header;
    queries[slot].load(inputs.maps.q, rows, load_blocks(inputs, header.first_block, step));
    GradientTile& gradient = grad_out[grad_out_ring.acquire(step)];
    gradient.load(inputs.maps.grad_out, rows, grad_out_ring.expect(step, sizeof(gradient)));
    if constexpr (kBiased) {
      if ((header.flags & kTileBiased) == 0) return;
      biases[bias_ring.acquire(bias_step)].load(inputs.maps.bias, inputs.modifiers, rows,
                                                work.keys.begin, bias_ring, bias_step);
    }
  }

  // Returns the step's barrier, which expects the tile of queries as well.
  ATTENTILE_DEVICE Barrier& load_blocks(const KeyMajorInputs& inputs, int first, uint32_t step) {
    constexpr int kRowBytes = kQueries / 2 * sizeof(DropoutPair);
    const int slot = query_ring.slot(step);
    const bool drops = kLoadsDropoutRows && inputs.dropout_rows != nullptr;
    Barrier& done = query_ring.expect(step, sizeof(QueryTile) + sizeof(blocks[0]) +
                                                (drops && !kRowsReplaceRanges ? kRowBytes : 0));
    const QueryBlock* const source = inputs.blocks + first;
    if (drops && kRowsReplaceRanges) {
      constexpr size_t kBefore = offsetof(QueryBlock, key_begin);
      constexpr size_t kAfter = offsetof(QueryBlock, seen);
      static_assert(!kRowsReplaceRanges || kAfter - kBefore == kRowBytes);
      copy_bytes(blocks[slot], source, kBefore, done);
      copy_bytes(&blocks[slot][0].seen, &source->seen, sizeof(QueryBlock) - kAfter, done);
    } else {
      copy_bytes(blocks[slot], source, sizeof(blocks[0]), done);
    }
    if constexpr (kLoadsDropoutRows) {
      if (drops) {
        copy_bytes(dropout_rows(slot), inputs.dropout_rows + int64_t{first} * QueryBlock::kQueries,
                   kRowBytes, done);
      }
    }
    return done;
  }

  template <typename Chores>
  ATTENTILE_DEVICE void load_keys_and_values(const KeyMajorInputs& inputs, Chores chores) {
    TileLoader key_loader(inputs.maps.k, inputs.geometry.keys, keys_landed);
    TileLoader value_loader(inputs.maps.v, inputs.geometry.keys, values_landed);
    follow_work(works, work_ring, [&](const Work& work, uint32_t round) {
      const auto rows = [&](int groups_per_head, int origin = 0) {
        return RowSpan{work.item, work.head_group / groups_per_head, origin + work.keys.begin,
                       kKeys};
      };
      // The slots may come free only at the last moment, so the rows should be waiting in L2.
      if (elect_one()) {
        KeyTile::prefetch(inputs.maps.k, rows(inputs.groups_per_key_head, work.key_origin));
        ValueTile::prefetch(inputs.maps.v, rows(inputs.groups_per_value_head, work.key_origin));
      }
      key_loader.load(keys[key_ring.acquire(round)], key_ring, round,
                      rows(inputs.groups_per_key_head), work.seen, work.key_origin);
      value_loader.load(values[value_ring.acquire(round)], value_ring, round,
                        rows(inputs.groups_per_value_head), work.seen, work.key_origin);
      chores.after_loading_keys(round);
    });
  }
};

}  // namespace attentile::cuda::hopper
