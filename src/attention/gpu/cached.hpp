// Attention over a cache on a GPU.
#pragma once

#include <cstddef>

#include "attention/cached/plan.hpp"
#include "attention/cached/validate.hpp"
#include "base/cuda/runtime/device.hpp"

namespace attentile::cuda {

// Enqueues the append and the attention. Only under ATTENTILE_CHECK does it wait.
void run_with_cache(const ValidatedCache& call, const GpuDecodePlan& plan, std::byte* workspace,
                    const Queue& queue);
void run_with_cache(const ValidatedCache& call, const GpuPrefillPlan& plan, std::byte* workspace,
                    const Queue& queue);

}  // namespace attentile::cuda
