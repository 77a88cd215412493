// Calls on CSR matrices, on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cuda/runtime/device.hpp"
#include "csr/plan.hpp"

namespace attentile::cuda {

// Enqueues the plan's steps. It waits only to fill in `entries`, unless that is null, or if
// ATTENTILE_CHECK asks it to check the indices.
void run_csr(const csr::GpuPlan& plan, std::byte* workspace, int64_t* entries, const Queue& queue);

}  // namespace attentile::cuda
