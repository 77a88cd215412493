// For the plans of other Hopper kernels in which a block keeps a tile of queries.
#pragma once

#include "attention/plans/hopper_plan.hpp"

namespace attentile {

// Schedules a kernel with the given place in its own list, as the forward kernel is scheduled.
HopperLaunch schedule_query_tiles(const AttentionProblem& problem, const GpuInfo& gpu,
                                  CommonGpuPlan& common, WorkspaceLayout& workspace, size_t index,
                                  int tile_queries);

}  // namespace attentile
