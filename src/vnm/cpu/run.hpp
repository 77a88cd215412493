// V:N:M matrices on the CPU.
#pragma once

#include <cstddef>

#include "base/cpu/runtime/threads.hpp"
#include "vnm/plan.hpp"
#include "vnm/validate.hpp"

namespace attentile::cpu {

// Checks the patterns, and then runs the plan.
void run_vnm(const vnm::Validated& call, const vnm::CpuPlan& plan, std::byte* workspace,
             const Threads& threads);

}  // namespace attentile::cpu
