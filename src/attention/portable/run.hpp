// Runs the portable kernels, for Ampere and every later card, on one slice of an attention call.
#pragma once

#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/portable_plan.hpp"

namespace attentile::cuda::portable {

void run(const LaunchArguments& args, const PortableAttentionPlan& plan);

}  // namespace attentile::cuda::portable
