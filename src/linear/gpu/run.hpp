// Linear attention on a GPU.
#pragma once

#include <cstddef>

#include "base/cuda/runtime/device.hpp"
#include "linear/plan.hpp"
#include "linear/validate.hpp"

namespace attentile::cuda {

// Enqueues the planned copies and kernels. It neither allocates nor waits, unless ATTENTILE_CHECK
// asks it to check the call's values.
void run_linear_attention(const ValidatedLinear& call, const GpuLinearPlan& plan,
                          std::byte* workspace, const Queue& queue);

}  // namespace attentile::cuda
