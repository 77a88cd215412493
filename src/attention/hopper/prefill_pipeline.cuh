// The loading side of Hopper's prefill kernel.
#pragma once

#include "attention/gpu/prefill/gather.cuh"
#include "attention/plans/prefill_tiles.hpp"
#include "base/cuda/tile/ring.cuh"
#include "base/cuda/tile/shared_tile.cuh"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::prefill {

using hopper_tiles::kGroupRows;

// A work item, and which of its steps each consumer must take and mask.
template <int kGroups, int kKeys>
struct SharedOutWork : Work {
  static constexpr int kWarpRows = kGroupRows / kGroupWarps;

  struct alignas(16) WarpSteps {
    uint32_t first_plain;  // counted in all rounds; all the warp's rows see all of such a tile
    uint32_t plain;
    uint32_t key_origin;  // a tile's first key is this plus its step times kKeys
    float scale;
  };

  // A warpgroup sees nothing in the tiles before and after these. Never empty.
  alignas(8) Range<int> own_tiles[kGroups];
  WarpSteps of_warps[kGroups * kGroupWarps];

  // For a whole warp.
  ATTENTILE_DEVICE void share_out(const Call& call, uint32_t first_step) {
    const int lane = fresh_thread_index() % kWarpThreads;
    const auto from_first = [&](int key) -> unsigned { return larger(key - keys.begin, 0); };
    if (lane < kGroups * kGroupWarps) {
      const int row = lane * kWarpRows;
      const int begin =
          ceil_div<unsigned>(from_first(visible(call, row + kWarpRows - 1).begin), kKeys);
      const int end = from_first(visible(call, row).end) / kKeys;
      of_warps[lane] = {first_step + begin, static_cast<uint32_t>(larger(end - begin, 0)),
                        keys.begin - first_step * kKeys, scale};
    }
    if (lane < kGroups) {
      const int row = lane * kGroupRows;
      const int begin = smaller<int>(from_first(visible(call, row).begin) / kKeys, steps - 1);
      const int end =
          ceil_div<unsigned>(from_first(visible(call, row + kGroupRows - 1).end), kKeys);
      own_tiles[lane] = {begin, larger(row < rows ? end : 0, begin + 1)};
    }
  }
};

template <int kIndex>
struct Pipeline {
  static constexpr hopper_tiles::QueryMajorTiles kTiles = prefill_tiles::kHopper[kIndex];
  static constexpr int kGroups = kTiles.groups;
  static constexpr int kKeys = kTiles.keys;
  static constexpr int kKeyFeatures = kTiles.key_features;
  static constexpr int kValueFeatures = kTiles.value_features;
  static constexpr bool kStagesResults = false;
  using Roles = WarpRoles<kGroups>;

  SharedTile<kGroupRows, kKeyFeatures> queries[kTiles.row_stages * kGroups];
  SharedTile<kKeys, kKeyFeatures> keys[kTiles.key_stages];
  SharedTile<kKeys, kValueFeatures> values[kTiles.value_stages];
  SharedOutWork<kGroups, kKeys> works[kTiles.work_stages];
  Ring<kTiles.row_stages> row_rings[kGroups];
  Ring<kTiles.key_stages> key_ring;
  Ring<kTiles.value_stages> value_ring;
  Ring<kTiles.work_stages> work_ring;

  ATTENTILE_DEVICE void init() {
    for (auto& ring : row_rings) ring.init(kGroupThreads, kGroupWarps);
    key_ring.init(kGroupThreads, Roles::kConsumerWarps);
    value_ring.init(kGroupThreads, Roles::kConsumerWarps);
    work_ring.init(1, Roles::kConsumerWarps + kGroupWarps);
  }

  ATTENTILE_DEVICE auto& query_tile(uint32_t round, int group) {
    return queries[round % kTiles.row_stages * kGroups + group];
  }
};

// Each of the four loading warps gathers a quarter of every tile, and the first also picks the
// work. A tile of keys is ready only after all values and queries that were asked for before it.
//
// A tile of float8 is converted and published a step after it was asked for, when it has landed.
template <typename Element, typename Shared>
class Loader {
 public:
  ATTENTILE_DEVICE Loader(Shared& shared, const Call& call) : shared_(shared), call_(call) {}

  ATTENTILE_DEVICE void run(int warp) {
    for (uint32_t round = 0;; ++round) {
      if (warp == 0) pick_work(round);
      const Work& work = shared_.works[shared_.work_ring.wait(round)];
      if (warp_uniform(work.steps) == 0) break;
      load_work(work, round);
      __syncwarp();
      if (elect_one()) shared_.work_ring.release_alone(round);
    }
    wait_for_all_copies();
    if (!call_.float8) return;
    widen_last<Shared::kKeyFeatures>(shared_.keys, shared_.key_ring);
    widen_last<Shared::kValueFeatures>(shared_.values, shared_.value_ring);
  }

 private:
  static constexpr int kKeys = Shared::kKeys;
  // A read of the page table returns only after the copies before it, so the further ahead it is,
  // the more copies can be under way. Each lane looks up a key of its own.
  static constexpr int kTilesAtOnce = kGroupThreads / kKeys;
  using Key = OwnKey<kKeys, kTilesAtOnce>;

  // For a whole warp. It takes from the block's own queue while that lasts, and then from the
  // other.
  static ATTENTILE_DEVICE int claim(ListTotals& totals, uint32_t round) {
    const int heavy_works = warp_uniform(totals.heavy_works);
    const int beyond = static_cast<int>(blockIdx.x) - warp_uniform(totals.heavy_blocks);
    if (round == 0) return beyond < 0 ? blockIdx.x : heavy_works + beyond;
    const auto next = [&](int queue) {
      return warp_uniform(fresh_thread_index() == 0 ? atomicAdd(totals.next + queue, 1) : 0);
    };
    if (beyond >= 0) {
      if (const int light = next(1); light < warp_uniform(totals.works)) return light;
    }
    const int heavy = next(0);
    return heavy < heavy_works ? heavy : next(1);
  }

  // The loaders run a few steps ahead, which is notice enough for the claim.
  ATTENTILE_DEVICE void pick_work(uint32_t round) {
    ListTotals& totals = *call_.list.totals;
    const int index = claim(totals, round);
    auto& work = shared_.works[shared_.work_ring.acquire(round)];
    if (index < warp_uniform(totals.works)) {
      work.describe(call_, index);
      work.share_out(call_, step_);
    } else {
      work.steps = 0;
    }
    __syncwarp();
    if (elect_one()) shared_.work_ring.ready(round).arrive();
  }

  ATTENTILE_DEVICE void load_work(const Work& work, uint32_t round) {
    Key next(call_, work, work.keys.begin);
    prefetch_queries(work);
    const int steps = warp_uniform(work.steps);
#pragma unroll 1
    for (int first = 0; first < steps; first += kTilesAtOnce) {
      Key own = next;
      own.check(call_, work);
      next = {call_, work, work.keys.begin + (first + kTilesAtOnce) * kKeys};
#pragma unroll 1
      for (int index = 0; index < smaller(int{kTilesAtOnce}, steps - first); ++index) {
        load<Shared::kKeyFeatures>(shared_.keys, shared_.key_ring, own, index, call_.k,
                                   work.key_head);
        load<Shared::kValueFeatures>(shared_.values, shared_.value_ring, own, index, call_.v,
                                     work.value_head);
        ++step_;
        if (first + index == 0) load_queries(work, round);
      }
    }
  }

  template <int kColumns, typename Tile, int kStages>
  ATTENTILE_DEVICE void load(Tile (&tiles)[kStages], Ring<kStages>& ring, const Key& own, int index,
                             const NumberedRows& source, int head) {
    Tile& tile = tiles[ring.acquire(step_)];
    own.template gather<kColumns>(&tile, source, head, call_.float8, index);
    if (!call_.float8) return arrive_after_copies(ring.ready(step_));
    commit_copies();
    wait_for_copies<2>();
    if (step_ > 0) widen_last<kColumns>(tiles, ring);
  }

  template <int kColumns, typename Tile, int kStages>
  ATTENTILE_DEVICE void widen_last(Tile (&tiles)[kStages], Ring<kStages>& ring) {
    TileQuarter<kKeys, kColumns>(tiles + ring.slot(step_ - 1)).template widen<Element>();
    ring.ready(step_ - 1).arrive();
  }

  // Their slots come free only at the last moment, so they should be waiting in L2 by then.
  ATTENTILE_DEVICE void prefetch_queries(const Work& work) const {
#pragma unroll
    for (int first = 0; first < Shared::kGroups * kGroupRows; first += kGroupThreads) {
      const Work::Place place = work.place(call_, first + fresh_thread_index());
      const char* const own = call_.q.at(work.query_number(call_, place));
#pragma unroll
      for (int column = 0; column < Shared::kKeyFeatures; column += kPanelColumns)
        prefetch_line(own + 2 * column, column < call_.q.features);
    }
  }

  ATTENTILE_DEVICE void load_queries(const Work& work, uint32_t round) {
#pragma unroll 1
    for (int group = 0; group < Shared::kGroups; ++group) {
      shared_.row_rings[group].acquire(round);
      gather_queries<kGroupRows, Shared::kKeyFeatures>(&shared_.query_tile(round, group), call_,
                                                       work, group * kGroupRows);
      arrive_after_copies(shared_.row_rings[group].ready(round));
    }
  }

  Shared& shared_;
  const Call& call_;
  uint32_t step_ = 0;  // tiles of keys asked for, in all rounds
};

}  // namespace attentile::cuda::prefill
