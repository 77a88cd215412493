// Calls on CSR matrices, on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cpu/runtime/threads.hpp"
#include "csr/plan.hpp"

namespace attentile::cpu {

// Checks the indices, and then runs the plan. `entries` may be null.
void run_csr(const csr::CpuPlan& plan, std::byte* workspace, int64_t* entries,
             const Threads& threads);

}  // namespace attentile::cpu
