// Softmax attention on Hopper.
#pragma once

#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/hopper_plan.hpp"

namespace attentile::cuda::hopper {

void run(const LaunchArguments& args, const HopperAttentionPlan& plan);

}  // namespace attentile::cuda::hopper
