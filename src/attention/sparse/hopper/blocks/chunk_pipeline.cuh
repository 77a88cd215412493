// The loading side of the query-major kernels, where a tile of keys is made of listed chunks.
#pragma once

#include <climits>
#include <cstdint>

#include "attention/hopper/query_major.cuh"
#include "attention/sparse/hopper/blocks/lone_consumer.cuh"
#include "attention/sparse/hopper/blocks/tile_lists.cuh"

namespace attentile::cuda::listed::blocks {

struct ChunkHeader : hopper::KeyHeader {
  int gap;  // from the end of the first chunk to the second

  ATTENTILE_DEVICE ChunkHeader for_warp(int warp) const {
    return {KeyHeader::for_warp(warp), warp_uniform(gap)};
  }
};

// What the loaders take. The consumers need only the dense inputs.
struct ChunkInputs {
  const hopper::QueryMajorInputs& dense;
  const OrderedSource& source;
  const ChunkLists& lists;
};

// The chunks of one step, as ListedWork has them.
template <int kCount>
struct alignas(kCount * sizeof(int)) Chunks {
  int items[kCount];

  ATTENTILE_DEVICE int first_key(int chunk) const { return items[chunk] & -kChunkKeys; }
  ATTENTILE_DEVICE int flags() const { return (items[0] | items[kCount - 1]) & (kChunkKeys - 1); }
};

// As TileLoader, with a box for each chunk. Chunks past the last key arrive as zeros.
class ChunkLoader {
 public:
  ATTENTILE_DEVICE ChunkLoader(const CUtensorMap& map, int keys, Barrier& landed)
      : map_(map), keys_(keys), landed_(landed) {}

  template <typename Tile, int kStages, int kCount>
  ATTENTILE_DEVICE void load(Tile& tile, Ring<kStages>& ring, uint32_t step, int item, int head,
                             Chunks<kCount> chunks, Range<int> trusted) {
    bool clean = true;
#pragma unroll
    for (int chunk = 0; chunk < kCount; ++chunk) {
      const int first = chunks.first_key(chunk);
      clean &= first >= keys_ || trusted.covers(first, smaller(kChunkKeys, keys_ - first));
    }
    const auto start = [&](Barrier& done) {
#pragma unroll
      for (int chunk = 0; chunk < kCount; ++chunk) {
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel) {
          copy_box(tile.panels[panel] + chunk * kChunkKeys * kPanelRowBytes, map_,
                   {panel * kPanelColumns, chunks.first_key(chunk), head, item}, done);
        }
      }
    };
    if (clean) [[likely]] {
      if (elect_one()) start(ring.expect(step, sizeof(tile)));
      return;
    }
    if (elect_one()) {
      landed_.arrive_expecting(sizeof(tile));
      start(landed_);
    }
    landed_.wait(parity_);
    parity_ ^= 1;
    tile.zero_rows({0, kCount * kChunkKeys}, [&](int row) {
      const int first = row < kChunkKeys ? chunks.first_key(0) : chunks.first_key(kCount - 1);
      return !trusted.covers(first + row % kChunkKeys, 1);
    });
    fence_shared_writes();
    ring.publish(step);
  }

 private:
  const CUtensorMap& map_;
  int keys_;
  Barrier& landed_;
  uint32_t parity_ = 0;
};

template <int /*kGroups*/, int /*kKeys*/>
using WorkOf = ListedWork;

template <const auto& kList, int kIndex, Pass kPass>
struct ChunkPipeline : hopper::QueryMajorPipeline<kList, kIndex, kPass, WorkOf, ChunkHeader> {
  using Dense = hopper::QueryMajorPipeline<kList, kIndex, kPass, WorkOf, ChunkHeader>;
  using Dense::key_ring, Dense::value_ring, Dense::work_ring, Dense::works;
  static constexpr int kChunks = Dense::kKeys / kChunkKeys;
  static constexpr int kResidents = blocks_tiles::residents_for(Dense::kGroups);
  using Roles = RolesOf<Dense::kGroups>;
  static_assert(kChunks <= 2 && !Dense::kBiased && !Dense::kDrops);

  ATTENTILE_DEVICE void load(const ChunkInputs& inputs, int warp) {
    if (warp == 0) {
      pick_work(inputs);
    } else if (warp == 1) {
      load_keys(inputs.dense);
    } else if (warp == 2) {
      load_values(inputs.dense);
    } else if (!Dense::kStagesResults && elect_one()) {
      this->load_rows(inputs.dense);
    }
  }

  // For the consumers, on an edge tile.
  static ATTENTILE_DEVICE auto shown_keys(const Geometry& geometry, const ListedWork& work,
                                          const ChunkHeader& header, int group) {
    const RowSpan rows = work.rows_of(group);
    hopper::ShownKeys<Dense::kKeys> shown;
    shown.find(work.visible[group * kGroupRows + shown.own_row()],
               (header.flags & kTileMasked) != 0, geometry,
               {rows.item, rows.head, rows.first, header.first_key}, header.gap);
    return shown;
  }

 private:
  ATTENTILE_DEVICE void pick_work(const ChunkInputs& inputs) {
    constexpr int kVectors = sizeof(ListedWork) / sizeof(uint4);
    const TileSchedule& schedule = inputs.source.source.schedule;
    // The other warps touch nothing in global memory until they get work.
    wait_for_earlier_kernels();
    for (uint32_t round = 0;; ++round) {
      const int index = inputs.source.claim(round);
      ListedWork& work = works[work_ring.acquire(round)];
      if (index >= schedule.size()) return hopper::end_work(work, work_ring, round);
      const TileSchedule::Tile tile = schedule.tile(index);
      const auto* const source = reinterpret_cast<const uint4*>(&inputs.lists.work_at(tile));
      // All loads come before the stores, so that their latencies do not add up.
      uint4 vectors[ceil_div(kVectors, kWarpThreads)];
#pragma unroll
      for (int i = 0; i * kWarpThreads < kVectors; ++i)
        vectors[i] = source[smaller(i * kWarpThreads + lane_index(), kVectors - 1)];
#pragma unroll
      for (int i = 0; i * kWarpThreads < kVectors; ++i) {
        const int place = i * kWarpThreads + lane_index();
        if (place < kVectors) reinterpret_cast<uint4*>(&work)[place] = vectors[i];
      }
      __syncwarp();
      if (lane_index() == 0) work.head = inputs.lists.first_head(tile);
      work_ring.publish(round);
      this->nearly_done.wait(round % 2);
    }
  }

  // Calls visit(chunks) for each step. One load brings 32 of them.
  static ATTENTILE_DEVICE void for_each_step(const ListedWork& work, auto visit) {
    const auto* const all = reinterpret_cast<const Chunks<kChunks>*>(work.chunks);
    const int steps = work.steps;
    Chunks<kChunks> own{};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (step % kWarpThreads == 0) own = all[smaller(step + lane_index(), steps - 1)];
      Chunks<kChunks> chunks;
#pragma unroll
      for (int i = 0; i < kChunks; ++i)
        chunks.items[i] = __shfl_sync(kWholeWarp, own.items[i], step % kWarpThreads);
      visit(chunks);
    }
  }

  static ATTENTILE_DEVICE ChunkHeader header_of(const ListedWork& work, Chunks<kChunks> chunks) {
    const int first = chunks.first_key(0);
    const int last = chunks.first_key(kChunks - 1);
    const Range<int> common = work.common[lane_index() % ListedWork::kStrips];
    const bool edge = !common.covers(first, kChunkKeys) || !common.covers(last, kChunkKeys) ||
                      (chunks.flags() & kTileMasked) != 0;
    const int edges = __ballot_sync(kWholeWarp, edge) & ((1 << ListedWork::kStrips) - 1);
    return {{first, chunks.flags() | edges << ChunkHeader::kFirstEdgeBit},
            last - first - kChunkKeys};
  }

  ATTENTILE_DEVICE void load_keys(const hopper::QueryMajorInputs& inputs) {
    // The counter, the order, the work and its chunks each take a trip to the L2 cache.
    constexpr int kTilesOfNotice = 4;
    ChunkLoader loader(inputs.maps.k, inputs.geometry.keys, this->keys_landed);
    uint32_t step = 0;
    hopper::follow_work(works, work_ring, [&](const ListedWork& work, uint32_t) {
      const int head = work.head / inputs.heads_per_key_head;
      const uint32_t notice_step = step + larger(work.steps - kTilesOfNotice, 0);
      for_each_step(work, [&](Chunks<kChunks> chunks) {
        if (step == notice_step && lane_index() == 0) this->nearly_done.arrive();
        const ChunkHeader header = header_of(work, chunks);
        const int slot = key_ring.acquire(step);
        this->headers[slot] = header;
        // Going forward, a hidden key's score is replaced, so its garbage does no harm.
        loader.load(this->keys[slot], key_ring, step++, work.item, head, chunks,
                    kPass == Pass::forward ? Range<int>{0, INT_MAX} : work.trusted);
      });
    });
  }

  ATTENTILE_DEVICE void load_values(const hopper::QueryMajorInputs& inputs) {
    ChunkLoader loader(inputs.maps.v, inputs.geometry.keys, this->values_landed);
    uint32_t step = 0;
    hopper::follow_work(works, work_ring, [&](const ListedWork& work, uint32_t) {
      const int head = work.head / inputs.heads_per_value_head;
      for_each_step(work, [&](Chunks<kChunks> chunks) {
        auto& tile = this->values[value_ring.acquire(step)];
        loader.load(tile, value_ring, step++, work.item, head, chunks, work.trusted);
      });
    });
  }
};

}  // namespace attentile::cuda::listed::blocks
