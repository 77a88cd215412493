// The loading side of Hopper's tangent kernel. A block keeps a tile of queries and their tangents.
#pragma once

#include "attention/hopper/query_major.cuh"
#include "attention/tangent/hopper_tiles.hpp"

namespace attentile::cuda::hopper {

struct TangentInputs : QueryMajorInputs {
  TensorMaps tangent_maps;
  ScoreModifiers tangent_modifiers;
  bool q_moves, k_moves, v_moves;
  bool logits_move;  // if not, V is not needed

  ATTENTILE_DEVICE int tiles_per_step() const { return 1 + k_moves + v_moves + logits_move; }
  ATTENTILE_DEVICE bool moves_bias(int flags) const {
    return tangent_modifiers.bias.present() && (flags & kTileLive) != 0;
  }
};

// K, K', V' and V pass through one ring in that order, but for those that are not needed. With
// rings of their own they would not fit beside wide queries.
template <int kIndex>
struct TangentPipeline {
  // It lends the headers and masks of its tiles.
  struct Dense : QueryMajorPipeline<hopper_tiles::kTangentTiles, kIndex, Pass::backward> {
    using QueryMajorPipeline<hopper_tiles::kTangentTiles, kIndex, Pass::backward>::header_of;
  };
  static constexpr QueryMajorTiles kTiles = Dense::kTiles;
  static constexpr bool kGeneral = Dense::kModified;
  static constexpr bool kNonlinear = Dense::kNonlinear;
  static constexpr int kGroups = kTiles.groups;
  static constexpr int kKeys = kTiles.keys;
  static constexpr int kFeatures = kTiles.key_features;
  static constexpr int kStages = kTiles.key_stages + kTiles.value_stages;
  static constexpr int kBiasPanels = kGeneral ? hopper_tiles::bias_panels(kTiles) : 0;
  // Two warps fill the ring. With fewer slots, one could wait for a phase that is two turns ahead.
  static_assert(kStages >= 3 && kTiles.work_stages == 2);
  using Roles = WarpRoles<kGroups>;
  using QueryTile = typename Dense::QueryTile;
  using Tile = SharedTile<kKeys, kFeatures>;
  using Biases = BiasTile<kTiles.queries(), kKeys>;

  // These have a bit for each consumer warp.
  struct Work : Dense::Work {
    unsigned cancelled;  // it wants the work again
    unsigned recentred;  // this is the second time, and it has left its centres in the workspace
  };

  QueryTile queries[kGroups];
  QueryTile query_tangents[kGroups];
  Tile tiles[kStages];
  Slots<SharedTile<kTiles.queries(), kPanelColumns>, kBiasPanels> bias_panels;
  Work works[2];
  KeyHeader headers[kStages];
  Ring<1> row_rings[kGroups];
  Ring<kStages> ring;
  Ring<larger(kBiasPanels, 1)> bias_ring;
  Ring<2> work_ring;
  Barrier nearly_done;  // the key loader asks for the next work
  Barrier landed[4];

  ATTENTILE_DEVICE void init() {
    for (auto& each : row_rings) each.init(1, kGroupWarps);
    ring.init(1, Roles::kConsumerWarps);
    bias_ring.init(1, Roles::kConsumerWarps);
    work_ring.init(1, Roles::kConsumerWarps + 3);
    nearly_done.init(1);
    for (Barrier& each : landed) each.init(1);
    for (Work& work : works) work.cancelled = 0;
  }

  ATTENTILE_DEVICE void load(const TangentInputs& inputs, int warp) {
    if (warp == 0) {
      pick_work(inputs);
    } else if (warp == 1) {
      load_keys(inputs);
    } else if (warp == 2) {
      load_values(inputs);
    } else if (elect_one()) {
      load_rows(inputs);
    }
  }

  // A tile of a bias may take two panels, and then the ring's odd slots are never used.
  static ATTENTILE_DEVICE int panels_of(const Numbers& bias) {
    return ceil_div((bias.type == ElementType::float32 ? 2 : 1) * kKeys, kPanelColumns);
  }
  ATTENTILE_DEVICE Biases& biases(int slot) { return reinterpret_cast<Biases&>(bias_panels[slot]); }

 private:
  // Work whose terms have cancelled comes before any new work.
  ATTENTILE_DEVICE void pick_work(const TangentInputs& inputs) {
    int claims = 0;
    for (uint32_t round = 0;; ++round) {
      Work& work = works[work_ring.acquire(round)];
      Work* done = &work;
      int index = 0;
      if (work.cancelled == 0 &&
          (index = inputs.source.claim(claims++)) >= inputs.source.schedule.size()) {
        done = &works[work_ring.acquire(round + 1)];
        if (done->cancelled == 0) return end_work(work, work_ring, round);
      }
      const unsigned cancelled = done->cancelled;
      const RowSpan rows = cancelled != 0 ? done->rows_of(0) : rows_at(inputs, index);
      __syncwarp();
      done->cancelled = 0;
      work.recentred = cancelled;
      work.describe(inputs.geometry, rows.item, rows.head, {rows.first, rows.first + rows.count});
      work_ring.publish(round);
      nearly_done.wait(round % 2);
    }
  }

  ATTENTILE_DEVICE void load_tile(TileLoader& loader, uint32_t item, const Work& work, int head,
                                  int first_key) {
    loader.load(tiles[ring.slot(item)], ring, item, {work.item, head, first_key, kKeys},
                work.trusted, 0);
  }

  ATTENTILE_DEVICE void load_keys(const TangentInputs& inputs) {
    constexpr int kTilesOfNotice = 3;
    TileLoader keys(inputs.maps.k, inputs.geometry.keys, landed[0]);
    TileLoader tangents(inputs.tangent_maps.k, inputs.geometry.keys, landed[1]);
    uint32_t item = 0;
    uint32_t bias_item = 0;
    follow_work(works, work_ring, [&](const Work& work, uint32_t) {
      const int head = work.head / inputs.heads_per_key_head;
      int until_notice = larger(work.steps - kTilesOfNotice, 0);
      work.for_each_tile(inputs.geometry, [&](int first_key, int flags) {
        if (until_notice-- == 0 && lane_index() == 0) nearly_done.arrive();
        const KeyHeader header = Dense::header_of(work, first_key, flags);
        headers[ring.acquire(item)] = header;
        load_tile(keys, item, work, head, first_key);
        if (inputs.k_moves) {
          ring.acquire(item + 1);
          load_tile(tangents, item + 1, work, head, first_key);
        }
        item += inputs.tiles_per_step();
        if constexpr (kGeneral) {
          const auto load_bias = [&](const CUtensorMap& map) {
            Biases& tile = biases(bias_ring.acquire(bias_item));
            if (elect_one())
              tile.load(map, inputs.modifiers, work.rows_of(0), first_key, bias_ring, bias_item);
            bias_item += panels_of(inputs.modifiers.bias);
          };
          if ((flags & kTileBiased) != 0) load_bias(inputs.maps.bias);
          // The scan skips a bias of zeros, which says nothing of its tangent.
          if (inputs.moves_bias(flags)) load_bias(inputs.tangent_maps.bias);
        }
      });
    });
  }

  ATTENTILE_DEVICE void load_values(const TangentInputs& inputs) {
    TileLoader tangents(inputs.tangent_maps.v, inputs.geometry.keys, landed[2]);
    TileLoader values(inputs.maps.v, inputs.geometry.keys, landed[3]);
    uint32_t item = 0;
    follow_work(works, work_ring, [&](const Work& work, uint32_t) {
      const int head = work.head / inputs.heads_per_value_head;
      work.for_each_tile(inputs.geometry, [&](int first_key, int) {
        item += 1 + inputs.k_moves;
        if (inputs.v_moves) {
          ring.acquire(item);
          load_tile(tangents, item++, work, head, first_key);
        }
        if (inputs.logits_move) {
          ring.acquire(item);
          load_tile(values, item++, work, head, first_key);
        }
      });
    });
  }

  ATTENTILE_DEVICE void load_rows(const TangentInputs& inputs) {
    for (uint32_t round = 0;; ++round) {
      const Work& work = works[work_ring.wait(round)];
      if (work.steps == 0) return;
#pragma unroll 1
      for (int group = 0; round > 0 && group < kGroups; ++group) {
        QueryTile::prefetch(inputs.maps.q, work.rows_of(group));
        if (inputs.q_moves) QueryTile::prefetch(inputs.tangent_maps.q, work.rows_of(group));
      }
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        row_rings[group].acquire(round);
        Barrier& done = row_rings[group].expect(round, (1 + inputs.q_moves) * sizeof(QueryTile));
        queries[group].load(inputs.maps.q, work.rows_of(group), done);
        if (inputs.q_moves)
          query_tangents[group].load(inputs.tangent_maps.q, work.rows_of(group), done);
      }
      work_ring.release_alone(round);
    }
  }
};

}  // namespace attentile::cuda::hopper
