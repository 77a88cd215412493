// Where the kernels for lists of blocks find their work items, and each item's tiles.
#pragma once

#include <cstdint>

#include "attention/sparse/blocks_tiles.hpp"
#include "attention/sparse/hopper/blocks/launches.hpp"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::listed::blocks {

using blocks_tiles::kChunkKeys;
using blocks_tiles::kGroupRows;
using blocks_tiles::ListedWork;
using blocks_tiles::OrderState;

// Hands out a schedule's works, and its last ones in an order that a pass has left here.
struct OrderedSource {
  WorkSource source;
  OrderState* state;
  int* order;
  int ordered;

  OrderedSource(const LaunchArguments& args, const BlocksLaunch& launch)
      : source{launch.dense.schedule, launch.ordered_works > 0
                                          ? &args.scratch<OrderState>(launch.state_offset)->counter
                                          : nullptr},
        state(args.scratch<OrderState>(launch.state_offset)),
        order(args.scratch<int>(launch.order_offset)),
        ordered(launch.ordered_works) {}

  ATTENTILE_DEVICE int first_ordered() const { return source.schedule.size() - ordered; }

  // As WorkSource::claim.
  ATTENTILE_DEVICE int claim(int round) const {
    const int index = source.claim(round);
    const int place = index - first_ordered();
    return place >= 0 && place < ordered ? order[place] : index;
  }
};

// For the query-major kernels. Works are numbered by item, then head, then position.
struct ChunkLists {
  ListedWork* works;
  int heads;
  int tiles;
  int heads_per_work;
  Divisor heads_served;  // the query heads of each of `heads`

  ChunkLists(const LaunchArguments& args, const BlocksPlan& plan)
      : works(args.scratch<ListedWork>(plan.chunk_lists.works_offset)),
        heads(plan.chunk_lists.heads),
        tiles(plan.query_major->dense.schedule.tiles_per_head),
        heads_per_work(plan.chunk_lists.pairs_heads ? blocks_tiles::kGroups : 1),
        heads_served(args.query_heads() / heads) {}

  ATTENTILE_DEVICE int first_head(TileSchedule::Tile tile) const {
    return tile.head * heads_per_work;
  }

  // The last queries go first, as they see the most under a causal mask.
  ATTENTILE_DEVICE const ListedWork& work_at(TileSchedule::Tile tile) const {
    const int head = heads_served.divide(first_head(tile)).quotient;
    return works[(tile.item * heads + head) * tiles + (tiles - 1 - tile.rank)];
  }

  ATTENTILE_DEVICE int steps_at(TileSchedule::Tile tile) const { return work_at(tile).steps; }
};

// For the key-major kernels. The heads of a group share their lists.
struct QueryLists {
  InverseLists inverse;
  int tile_keys;
  Divisor block_keys;
  Divisor tiles_per_block;  // of queries
  Divisor heads_per_group;
  Divisor groups_per_list;

  QueryLists(const Arguments& args, const BlocksPlan& plan)
      : inverse(args.inverse),
        tile_keys(tiles_of(plan).kept_keys()),
        block_keys(plan.block_keys),
        tiles_per_block(plan.block_queries / tiles_of(plan).queries),
        heads_per_group(static_cast<int>(args.dense.query_heads() / args.plan.dense.head_groups)),
        groups_per_list(static_cast<int>(args.plan.dense.head_groups / args.problem.lists.heads)) {}

  static const blocks_tiles::KeyTiles& tiles_of(const BlocksPlan& plan) {
    return blocks_tiles::kKeyMajorTiles[plan.key_major->dense.tiles];
  }

  // The part of the inverse lists for the block in which `key` lies.
  ATTENTILE_DEVICE Range<int64_t> run_of(int item, int head_group, int key) const {
    return inverse.runs.at(item, groups_per_list.divide(head_group).quotient,
                           block_keys.divide(key).quotient);
  }

  // If none of them is hidden.
  ATTENTILE_DEVICE int steps_of(Range<int64_t> run) const {
    return static_cast<int>(run.size()) * tiles_per_block.value() * heads_per_group.value();
  }

  ATTENTILE_DEVICE int steps_at(TileSchedule::Tile tile) const {
    return steps_of(run_of(tile.item, tile.head, tile.rank * tile_keys));
  }
};

}  // namespace attentile::cuda::listed::blocks
