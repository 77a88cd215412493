// The arguments of the backward kernels in which a block keeps a tile of keys.
#pragma once

#include "attention/hopper/launches.hpp"
#include "attention/plans/hopper_tiles.hpp"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::hopper {

using hopper_tiles::KeyMajorTiles;

struct KeyMajorInputs {
  TensorMaps maps;
  Geometry geometry;
  ScoreModifiers modifiers;
  WorkSource source;
  ResultRows grad_k;
  ResultRows grad_v;
  const QueryBlock* blocks;
  int blocks_per_head;
  int query_heads;
  int heads_per_group;
  int groups_per_key_head;
  int groups_per_value_head;
  // For packed sequences: the owner of each tile of keys, and the band within a sequence.
  const varlen::Sequence* owners = nullptr;
  Band own_band;

  KeyMajorInputs(const LaunchArguments& args, const HopperLaunch& launch,
                 const KeyMajorTiles& tiles)
      : maps(args, tiles.queries, tiles.keys(), tiles.queries),
        geometry(args.geometry()),
        modifiers(args.modifiers()),
        source{launch.schedule, start_counter(args, launch)},
        grad_k(args.result_rows(args.data.grad_k, args.problem.layouts.grad_k,
                                args.problem.key_features)),
        grad_v(args.result_rows(args.data.grad_v, args.problem.layouts.grad_v,
                                args.problem.value_features)),
        blocks(args.query_blocks()),
        blocks_per_head(static_cast<int>(args.plan.blocks_per_head)),
        query_heads(args.query_heads()),
        heads_per_group(static_cast<int>(query_heads / args.plan.head_groups)),
        groups_per_key_head(static_cast<int>(args.plan.head_groups / args.problem.key_heads)),
        groups_per_value_head(static_cast<int>(args.plan.head_groups / args.problem.value_heads)) {
    if (args.problem.packed_sequences == 0) return;
    owners = args.packed_map->keys.owners;
    own_band = args.packed_map->band;
  }

  ATTENTILE_DEVICE int block_of(int item, int head, int query) const {
    return (item * query_heads + head) * blocks_per_head + query / QueryBlock::kQueries;
  }
};

}  // namespace attentile::cuda::hopper
