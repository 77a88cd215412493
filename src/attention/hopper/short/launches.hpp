// Hopper's kernels for short rows.
#pragma once

#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/short_plan.hpp"

namespace attentile::cuda::hopper::short_rows {

void launch_forward(const LaunchArguments& args, const ShortPlan& plan);
void launch_backward(const LaunchArguments& args, const ShortPlan& plan);

// Adds up the blocks' sums of the gradient of a shared bias, in a fixed order.
void launch_bias_totals(const LaunchArguments& args, const ShortPlan& plan);

}  // namespace attentile::cuda::hopper::short_rows
