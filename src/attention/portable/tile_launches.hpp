// Attention kernels in which all of a block's warps load and compute in step. The portable family
// compiles them with mma.sync, and the Hopper family those for plain float32 with wgmma.
#pragma once

#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/portable_plan.hpp"

namespace attentile::cuda::lockstep {

// Each runs the part of the plan that has its name.
void launch_splits(const Slice& slice, const Sm80AttentionPlan& plan);
template <Products kProducts>
void launch_forward(const Slice& slice, const Sm80AttentionPlan& plan);
template <Products kProducts>
void launch_query_gradient(const Slice& slice, const Sm80AttentionPlan& plan);
template <Products kProducts>
void launch_key_gradients(const Slice& slice, const Sm80AttentionPlan& plan);
void launch_query_sum_conversion(const Slice& slice);

}  // namespace attentile::cuda::lockstep
