// Linear attention on the CPU.
#pragma once

#include <cstddef>

#include "base/cpu/runtime/threads.hpp"
#include "linear/plan.hpp"
#include "linear/validate.hpp"

namespace attentile::cpu {

// Checks the values of the lengths and decays, and then runs the plan.
void run_linear_attention(const ValidatedLinear& call, const CpuLinearPlan& plan,
                          std::byte* workspace, const Threads& threads);

}  // namespace attentile::cpu
