// The memory-bound passes that run around every family's attention kernels.
#pragma once

#include <optional>

#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/sum_upkeep.hpp"

namespace attentile::cuda {

// Fills in what LaunchArguments::geometry() points to, for the mask and the bias.
void launch_scans(const LaunchArguments& args);

// Fills in the QueryBlocks and the dropout rows, and zeroes the counters and the query sums. With
// `upkeep` it zeroes the tallies, and only the first sums.
void launch_backward_preparation(const LaunchArguments& args,
                                 const std::optional<SumUpkeepPlan>& upkeep);

// Adds up the sinks' gradient from the QueryBlocks, and writes it after the last slice.
void launch_sink_gradient(const LaunchArguments& args);

}  // namespace attentile::cuda
