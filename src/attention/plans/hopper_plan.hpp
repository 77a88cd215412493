// Which Hopper kernels run an attention call, and in what order they take their tiles.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "attention/plans/gpu_common_plan.hpp"
#include "attention/plans/sum_upkeep.hpp"
#include "attention/problem.hpp"
#include "base/device_info.hpp"
#include "base/tile_schedule.hpp"
#include "base/workspace.hpp"

namespace attentile {

// One launch of a persistent kernel.
struct HopperLaunch {
  int tiles = 0;  // an index into the kernel's list in hopper_tiles.hpp
  int blocks = 0;
  TileSchedule schedule;
  int tile_queries = 0;  // if a block keeps queries; fewer than fit leave warpgroups idle
  std::optional<int64_t> counter_offset;  // in the workspace, if a counter hands out the tiles
  std::optional<SumUpkeepPlan> upkeep;
  // It needs nothing from the dQ kernel before it, and so takes each multiprocessor as that leaves.
  bool overlaps_query_gradient = false;
};

// Items and heads each count in either `owned` or `summed`, and are 1 in the other.
struct HopperBiasGradientLaunch {
  ScoreTiles owned;
  ScoreTiles summed;
  int parts = 1;  // into which each sum is split, to fill the card; they count as owned heads
  int blocks = 0;
};

struct HopperAttentionPlan {
  // The launches are then those of the panel kernels, and the key-major ones are dK's and dV's.
  bool in_panels = false;
  std::optional<HopperLaunch> forward;
  std::optional<HopperLaunch> query_gradient;
  std::optional<HopperLaunch> key_major[2];
  std::optional<HopperBiasGradientLaunch> bias_gradient;
};

// It leaves returned weights, and any bias gradient that it lacks, to the portable kernels.
HopperAttentionPlan plan_hopper_attention(const AttentionProblem& problem, const GpuInfo& gpu,
                                          CommonGpuPlan& common, WorkspaceLayout& workspace);

std::string describe(const HopperAttentionPlan& plan);

}  // namespace attentile
