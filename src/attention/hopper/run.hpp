// Softmax attention on Hopper.
#pragma once

#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/hopper_plan.hpp"

namespace attentile::cuda::sm90 {

void run(const Slice& slice, const Sm90AttentionPlan& plan);

}  // namespace attentile::cuda::sm90
