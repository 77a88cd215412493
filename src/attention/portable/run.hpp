// Runs the portable kernels, for Ampere and every later card, on one slice of an attention call.
#pragma once

#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/portable_plan.hpp"

namespace attentile::cuda::sm80 {

void run(const Slice& slice, const Sm80AttentionPlan& plan);

}  // namespace attentile::cuda::sm80
