// The arguments of the backward kernels in which a block keeps a tile of keys.
#pragma once

#include "attention/gpu/kernel_inputs.cuh"
#include "attention/hopper/dispatch.hpp"
#include "attention/hopper/tensor_maps.hpp"
#include "attention/plans/hopper_tiles.hpp"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::hopper {

using hopper_tiles::KeyMajorTiles;

struct KeyMajorInputs : KernelInputs {
  // Claiming work any earlier than this would unbalance the end of the grid.
  static constexpr int kStepsOfNotice = 2;

  TensorMaps maps;
  WorkSource source;
  ResultRows grad_k;
  ResultRows grad_v;
  bool overlaps_query_gradient;
  const DropoutRow<uint32_t>* dropout_rows;  // null without dropout
  int heads_per_group;
  int groups_per_key_head;
  int groups_per_value_head;

  KeyMajorInputs(const LaunchArguments& args, const HopperLaunch& launch,
                 const KeyMajorTiles& tiles)
      : KernelInputs(args),
        maps(args, tiles.queries, tiles.keys(), tiles.queries),
        source{launch.schedule, start_counter(args, launch)},
        grad_k(args.grad_k()),
        grad_v(args.grad_v()),
        overlaps_query_gradient(launch.overlaps_query_gradient),
        dropout_rows(args.dropout_rows()),
        heads_per_group(static_cast<int>(query_heads / args.plan.head_groups)),
        groups_per_key_head(static_cast<int>(args.plan.head_groups / args.problem.key_heads)),
        groups_per_value_head(static_cast<int>(args.plan.head_groups / args.problem.value_heads)) {}

  ATTENTILE_DEVICE int block_of(int item, int head, int query) const {
    return first_block(item, head) + query / QueryBlock::kQueries;
  }

  ATTENTILE_DEVICE int claim(int round) const { return source.claim(round); }

  // For a whole warp. Calls visit(head, tile, offered) for every 32 of the query tiles that may see
  // a work's keys, one in each lane. A group's heads follow each other at every position, or works
  // of different lengths would drift apart.
  ATTENTILE_DEVICE void offer_query_tiles(const auto& work, uint32_t /*steps_before*/,
                                          auto visit) const {
    const unsigned heads = heads_per_group;
    const unsigned count = work.tiles.size() * heads;
#pragma unroll 1
    for (unsigned first = 0; first < count; first += kWarpThreads) {
      const unsigned index = first + lane_index();
      const int head = work.head_group * heads + index % heads;
      const int passed = index / heads;
      visit(head, work.descends ? work.tiles.end - 1 - passed : work.tiles.begin + passed,
            index < count);
    }
  }
};

}  // namespace attentile::cuda::hopper
