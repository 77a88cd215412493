// The arguments of the backward kernels in which a block keeps a tile of keys.
#pragma once

#include "attention/hopper/launches.hpp"
#include "attention/plans/hopper_tiles.hpp"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::sm90 {

using sm90_tiles::KeyMajorTiles;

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

  KeyMajorInputs(const Slice& slice, const Sm90Launch& launch, const KeyMajorTiles& tiles)
      : maps(slice, tiles.queries, tiles.keys(), tiles.queries),
        geometry(slice.geometry()),
        modifiers(slice.modifiers()),
        source{launch.schedule, start_counter(slice, launch)},
        grad_k(slice.result_rows(slice.data.grad_k, slice.problem.layouts.grad_k,
                                 slice.problem.key_features)),
        grad_v(slice.result_rows(slice.data.grad_v, slice.problem.layouts.grad_v,
                                 slice.problem.value_features)),
        blocks(slice.query_blocks()),
        blocks_per_head(static_cast<int>(slice.plan.blocks_per_head)),
        query_heads(slice.query_heads()),
        heads_per_group(static_cast<int>(query_heads / slice.plan.head_groups)),
        groups_per_key_head(static_cast<int>(slice.plan.head_groups / slice.problem.key_heads)),
        groups_per_value_head(
            static_cast<int>(slice.plan.head_groups / slice.problem.value_heads)) {
    if (slice.problem.packed_sequences == 0) return;
    owners = slice.frame->keys.owners;
    own_band = slice.frame->band;
  }

  ATTENTILE_DEVICE int block_of(int item, int head, int query) const {
    return (item * query_heads + head) * blocks_per_head + query / QueryBlock::kQueries;
  }
};

}  // namespace attentile::cuda::sm90
