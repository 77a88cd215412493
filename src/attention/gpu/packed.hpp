// Attention over packed sequences on a GPU.
#pragma once

#include <cstddef>

#include "attention/packed/plan.hpp"
#include "attention/packed/validate.hpp"
#include "base/cuda/runtime/device.hpp"

namespace attentile::cuda {

void run_varlen(const ValidatedVarlen& call, const GpuVarlenPlan& plan, std::byte* workspace,
                const Queue& queue);

}  // namespace attentile::cuda
