// The portable attention kernels, in which all of a block's warps load and compute in step. Their
// products are mma.sync, or wgmma for plain float32 on Hopper.
#pragma once

#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/portable_plan.hpp"

namespace attentile::cuda::portable {

void run(const LaunchArguments& args, const PortableAttentionPlan& plan);

// Each runs the part of the plan that has its name.
void launch_splits(const LaunchArguments& args, const PortableAttentionPlan& plan);
template <Products kProducts>
void launch_forward(const LaunchArguments& args, const PortableAttentionPlan& plan);
template <Products kProducts>
void launch_query_gradient(const LaunchArguments& args, const PortableAttentionPlan& plan);
template <Products kProducts>
void launch_key_gradients(const LaunchArguments& args, const PortableAttentionPlan& plan);
void launch_query_sum_conversion(const LaunchArguments& args);
void launch_weights(const LaunchArguments& args, const PortableAttentionPlan& plan);
void launch_bias_gradient(const LaunchArguments& args, const PortableAttentionPlan& plan);
void launch_slope_gradient(const LaunchArguments& args, const PortableAttentionPlan& plan);

}  // namespace attentile::cuda::portable
