// The dense key-major kernels, which here stream only the queries that list their keys.
#include "attention/hopper/key_major_consumer.cuh"
#include "attention/hopper/key_major_wide.cuh"
#include "attention/sparse/hopper/blocks/lone_consumer.cuh"
#include "attention/sparse/hopper/blocks/tile_lists.cuh"

namespace attentile::cuda::listed::blocks {
namespace {

using blocks_tiles::kKeyMajorTiles;

// The copy engine's boxes of keys and values are what a block keeps.
hopper_tiles::KeyMajorTiles boxes_of(blocks_tiles::KeyTiles tiles) {
  tiles.halves_keys = tiles.kept_keys() == kGroupRows;
  return tiles;
}

struct Inputs : hopper::KeyMajorInputs {
  // The counter, the order, the run and its blocks each take a trip to the L2 cache.
  static constexpr int kStepsOfNotice = 6;

  OrderedSource works;
  QueryLists lists;
  bool rotates;

  Inputs(const Arguments& args, const BlocksPlan& plan)
      : KeyMajorInputs(args.dense, plan.key_major->dense, boxes_of(QueryLists::tiles_of(plan))),
        works(args.dense, *plan.key_major),
        lists(args, plan),
        rotates(plan.rotates_runs) {}

  ATTENTILE_DEVICE int claim(int round) const { return works.claim(round); }

  // How far through its queries a work of the usual length would now be, from 0 to 1. All blocks
  // take steps at the same pace, so works that start there find each other's queries in the L2
  // cache.
  ATTENTILE_DEVICE float phase_after(uint32_t steps) const {
    const float rounds = static_cast<float>(steps) * works.state->works_per_step;
    return rounds - floorf(rounds);
  }

  // As the dense one. A block that was listed twice is offered twice.
  ATTENTILE_DEVICE void offer_query_tiles(const auto& work, uint32_t steps_before,
                                          auto visit) const {
    const Range<int64_t> run = lists.run_of(work.item, work.head_group, work.keys.begin);
    const int32_t* const query_blocks = lists.inverse.query_blocks + run.begin;
    const int count = lists.steps_of(run);
    const int skipped =
        rotates ? smaller(static_cast<int>(phase_after(steps_before) * count), count) : 0;
#pragma unroll 1
    for (int first = 0; first < count; first += kWarpThreads) {
      const int index = first + lane_index();
      const int place = smaller(index, count - 1) + skipped;
      const auto [passed, head] =
          lists.heads_per_group.divide(place < count ? place : place - count);
      const auto [entry, part] = lists.tiles_per_block.divide(passed);
      const int tile = query_blocks[entry] * lists.tiles_per_block.value() + part;
      visit(work.head_group * heads_per_group + head, tile,
            index < count && work.tiles.covers(tile, 1));
    }
  }
};

using Parameters = hopper::KeyMajorParameters<Inputs>;

template <int kIndex>
using Pipeline = hopper::KeyMajorPipeline<kIndex, kKeyMajorTiles, Inputs,
                                          RolesOf<kKeyMajorTiles[kIndex].groups>>;

template <typename Element, int kIndex>
__global__ void __launch_bounds__(Pipeline<kIndex>::Roles::kThreads,
                                  blocks_tiles::residents_for(Pipeline<kIndex>::kGroups))
    attention_blocks_key_major(const __grid_constant__ Parameters parameters) {
  if constexpr (Pipeline<kIndex>::kTiles.splits_roles()) {
    hopper::run_key_major_wide<Element, Pipeline<kIndex>>(parameters.inputs);
  } else {
    hopper::run_key_major<Element, Pipeline<kIndex>>(parameters);
  }
}

}  // namespace

void launch_key_major(const Arguments& args, const BlocksPlan& plan) {
  const LaunchArguments& dense = args.dense;
  const HopperLaunch& launch = plan.key_major->dense;
  const Parameters parameters{{args, plan}, hopper::QuerySums(dense), {dense, launch}};
  with_kernel<kKeyMajorTiles.size()>(
      dense.problem.type(), launch.tiles, [&]<typename Element, int kIndex>() {
        using Shared = Pipeline<kIndex>;
        launch_kernel<attention_blocks_key_major<Element, kIndex>, sizeof(Shared)>(
            {.blocks = launch.blocks, .threads = Shared::Roles::kThreads, .early = true},
            dense.stream, parameters);
      });
}

}  // namespace attentile::cuda::listed::blocks
