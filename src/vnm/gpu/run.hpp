// V:N:M matrices on a GPU.
#pragma once

#include <cstddef>

#include "base/cuda/runtime/device.hpp"
#include "vnm/plan.hpp"
#include "vnm/validate.hpp"

namespace attentile::cuda {

void run_vnm(const vnm::Validated& call, const vnm::GpuPlan& plan, std::byte* workspace,
             const Queue& queue);

}  // namespace attentile::cuda
