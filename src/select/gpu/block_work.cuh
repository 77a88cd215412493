// Which tiles of heads a scoring block takes, and which tiles of keys with each.
#pragma once

#include <climits>

#include "base/cuda/tile/prefix_sum.cuh"
#include "select/gpu/launches.hpp"

namespace attentile::cuda::select_kernels {

// The queries of one tile of heads, counted within the slab.
struct TileQueries {
  int item;
  int first;
  int count;

  ATTENTILE_DEVICE TileQueries(const Scoring& scoring, int tile) {
    const int tiles = scoring.slab.tiles(scoring.slots);
    item = tile / tiles;
    first = tile % tiles << scoring.slots.log2_tile_queries;
    count = smaller(scoring.slots.tile_queries(), scoring.slab.queries - first);
  }
};

struct Segment {
  int tile;  // of heads, among those of the slab
  Range<int> key_tiles;
};

// It lies in shared memory. Only the GPU knows the queries' ranges, so each block works out its own
// share of its chain; see Schedule.
class BlockWork {
 public:
  // For the whole block.
  ATTENTILE_DEVICE void find(const Scoring& scoring, int tile_keys) {
    const selection::Schedule& schedule = scoring.schedule;
    const int block = blockIdx.x;
    // The last queries come first, since under `causal` they see the most.
    const int first =
        block / schedule.abreast / schedule.shares * schedule.abreast * schedule.chain_tiles +
        schedule.abreast - 1 - block % schedule.abreast;
    const int tiles =
        smaller(schedule.chain_tiles, ceil_div(scoring.tiles() - first, schedule.abreast));
    if (const int own = threadIdx.x; own < tiles)
      segments_[own] = {first + own * schedule.abreast, {INT_MAX, 0}};
    __syncthreads();
    find_ranges(scoring, tiles, tile_keys);
    __syncthreads();
    if (threadIdx.x < kWarpThreads)
      keep_share(tiles, block / schedule.abreast % schedule.shares, schedule.shares,
                 schedule.in_step);
    __syncthreads();
  }

  ATTENTILE_DEVICE int count() const { return count_; }
  // The last comes first; see keep_share.
  ATTENTILE_DEVICE Segment operator[](int index) const { return segments_[count_ - 1 - index]; }

 private:
  static constexpr int kLeastWrapped = 32 * selection::kHeadsCostInKeyTiles;

  ATTENTILE_DEVICE void find_ranges(const Scoring& scoring, int tiles, int tile_keys) {
    const selection::Slab& slab = scoring.slab;
    const int most = smaller(scoring.slots.tile_queries(), slab.queries);
#pragma unroll 1
    for (int row = threadIdx.x; row < tiles * most; row += blockDim.x) {
      Segment& segment = segments_[row / most];
      const TileQueries queries(scoring, segment.tile);
      if (row % most >= queries.count) continue;
      const Range<int> all =
          scoring.problem.scored(scoring.problem.visible(queries.item, queries.first + row % most));
      const Range<int> keys =
          Range<int>{all.begin - slab.first_key, all.end - slab.first_key}.intersect(
              {0, slab.keys});
      if (keys.empty()) continue;
      atomicMin(&segment.key_tiles.begin, keys.begin / tile_keys);
      atomicMax(&segment.key_tiles.end, ceil_div(keys.end, tile_keys));
    }
  }

  // For a warp. Blocks of one chain that need the same keys should read them at the same time. So a
  // block starts where one of its segments begins a tile's keys, or else at a multiple of the
  // shares' length, and wraps round.
  ATTENTILE_DEVICE void keep_share(int tiles, int share, int shares, bool in_step) {
    const int gap = tiles > 1 ? selection::kHeadsCostInKeyTiles : 0;
    const auto cost = [&](Range<int> keys) { return keys.empty() ? 0 : gap + keys.size(); };
    int total = 0;
#pragma unroll 1
    for (int i = lane_index(); i < tiles; i += kWarpThreads) total += cost(segments_[i].key_tiles);
    const int length = ceil_div(__reduce_add_sync(kWholeWarp, total), shares);
    int ahead = share * length;  // how far the share lies from the tiles at hand
    int count = 0;
#pragma unroll 1
    for (int i = lane_index(); i - lane_index() < tiles; i += kWarpThreads) {
      Segment segment = i < tiles ? segments_[i] : Segment{};
      Range<int>& keys = segment.key_tiles;
      const Prefix<int> prefix = warp_prefix(cost(keys));
      if (!keys.empty()) {
        const int begin = keys.begin + ahead - prefix.before - gap;
        keys = keys.intersect({begin, begin + length});
      }
      const unsigned kept = __ballot_sync(kWholeWarp, !keys.empty());
      __syncwarp();
      if (!keys.empty()) segments_[count + __popc(kept & (1U << lane_index()) - 1)] = segment;
      count += __popc(kept);
      ahead -= prefix.total;
    }
    __syncwarp();
    if (lane_index() != 0) return;
    if (Range<int>& keys = segments_[0].key_tiles;
        in_step && count == 1 && keys.size() >= kLeastWrapped) {
      const int middle = round_up(keys.begin, length);
      if (keys.begin < middle && middle < keys.end) {
        segments_[count++] = {segments_[0].tile, {middle, keys.end}};
        keys.end = middle;
      }
    }
    count_ = count;
  }

  Segment segments_[selection::kMostChainTiles];
  int count_;
};

}  // namespace attentile::cuda::select_kernels
