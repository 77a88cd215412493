// The delta rule's backward pass on Hopper.
#pragma once

#include <cstddef>

#include "delta/gpu/call.hpp"
#include "delta/hopper_backward_plan.hpp"

namespace attentile::cuda::delta_kernels {

void launch_hopper_backward(const Call& call, const HopperDeltaBackwardPlan& plan,
                            std::byte* workspace, void* stream);

}  // namespace attentile::cuda::delta_kernels
