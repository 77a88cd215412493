// The launch of the delta rule's forward pass on Hopper.
#pragma once

#include <cstddef>

#include "delta/gpu/call.hpp"
#include "delta/hopper_forward_plan.hpp"

namespace attentile::cuda::delta_kernels {

void launch_hopper_forward(const Call& call, const HopperForwardPlan& plan, std::byte* workspace,
                           void* stream);

}  // namespace attentile::cuda::delta_kernels
