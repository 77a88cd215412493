// What the tangent kernels' files define.
#pragma once

#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/hopper_plan.hpp"
#include "attention/plans/portable_plan.hpp"
#include "attention/tangent/problem.hpp"

namespace attentile::cuda::tangent_kernels {

// One slice of the batch.
struct Launch {
  const PortableLaunch& tiles;
  const LaunchArguments& primal;
  const PortableAttentionPlan& primal_splits;
  const LaunchArguments& tangent;
  const PortableAttentionPlan& tangent_splits;
  ScoreOperands<Numbers> scores;
  int64_t first_query;
};

template <Products kProducts>
void launch_tangent(const Launch& launch);
void launch_score_tangents(const Launch& launch);

// Redoes the results that are not finite. `whole` has the caller's own problem and tensors, with
// the inputs' tangents in the places of their gradients: a second whole problem would not fit among
// a kernel's parameters.
void launch_exact_route(const TangentProblem& problem, const TangentData& data,
                        const LaunchArguments& whole);

}  // namespace attentile::cuda::tangent_kernels

namespace attentile::cuda::hopper {

// `centres` has room for a number for each row of the slice.
void launch_tangent(const LaunchArguments& primal, const LaunchArguments& tangent,
                    const HopperLaunch& launch, float* centres);

}  // namespace attentile::cuda::hopper
