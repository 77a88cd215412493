// The kernels whose results have a number for each score.
#pragma once

#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/portable_plan.hpp"

namespace attentile::cuda::sm80 {

void launch_weights(const Slice& slice, const Sm80AttentionPlan& plan);
void launch_bias_gradient(const Slice& slice, const Sm80AttentionPlan& plan);
void launch_slope_gradient(const Slice& slice, const Sm80AttentionPlan& plan);

}  // namespace attentile::cuda::sm80
