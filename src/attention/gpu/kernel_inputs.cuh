// What the attention kernels of every GPU family are given, besides their own tensors.
#pragma once

#include "attention/gpu/launch_arguments.hpp"
#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda {

struct KernelInputs {
  Geometry geometry;
  varlen::TileOwners query_owners;
  varlen::TileOwners key_owners;
  ScoreModifiers modifiers;
  Alarm alarm;
  QueryBlock* blocks;  // backward only
  int blocks_per_head;
  int query_heads;
  int heads_per_key_head;
  int heads_per_value_head;

  explicit KernelInputs(const LaunchArguments& args)
      : geometry(args.geometry()),
        query_owners(args.query_owners()),
        key_owners(args.key_owners()),
        modifiers(args.modifiers()),
        alarm(args.alarm()),
        blocks(args.query_blocks()),
        blocks_per_head(static_cast<int>(args.plan.blocks_per_head)),
        query_heads(args.query_heads()),
        heads_per_key_head(static_cast<int>(query_heads / args.problem.key_heads)),
        heads_per_value_head(static_cast<int>(query_heads / args.problem.value_heads)) {}

  // The number of a head's first QueryBlock.
  ATTENTILE_DEVICE int first_block(int item, int head) const {
    if (geometry.sequences != nullptr) {
      constexpr int kBlocksPerTile = kPackedTileRows / QueryBlock::kQueries;
      return head * blocks_per_head + geometry.sequences[item].first_query_tile * kBlocksPerTile;
    }
    return (item * query_heads + head) * blocks_per_head;
  }
};

}  // namespace attentile::cuda
