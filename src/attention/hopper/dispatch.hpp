// The Hopper attention kernels, and which of them a plan runs.
#pragma once

#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/hopper_plan.hpp"

namespace attentile::cuda::hopper {

void run(const LaunchArguments& args, const HopperAttentionPlan& plan);

// Each runs the part of the plan that has its name.
void launch_forward(const LaunchArguments& args, const HopperLaunch& launch);
void launch_query_gradient(const LaunchArguments& args, const HopperLaunch& launch);
void launch_key_major(const LaunchArguments& args, const HopperLaunch& launch);
void launch_key_major_wide(const LaunchArguments& args, const HopperLaunch& launch);
void launch_panel_forward(const LaunchArguments& args, const HopperLaunch& planned);
void launch_panel_query_gradient(const LaunchArguments& args, const HopperLaunch& planned);
void launch_panel_key_gradient(const LaunchArguments& args, const HopperLaunch& planned);
void launch_panel_value_gradient(const LaunchArguments& args, const HopperLaunch& planned);
void launch_bias_gradient(const LaunchArguments& args, const HopperBiasGradientLaunch& launch);
void launch_query_sum_conversion(const LaunchArguments& args, const HopperLaunch& key_major);

// Returns the launch's counter, which will be zero when it starts; null if the launch has none.
int* start_counter(const LaunchArguments& args, const HopperLaunch& launch);

}  // namespace attentile::cuda::hopper
