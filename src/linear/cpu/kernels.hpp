// The entry point that is built once for each instruction set.
#pragma once

#include "base/cpu/runtime/each_build.hpp"
#include "base/cpu/runtime/float_mode.hpp"
#include "linear/plan.hpp"

namespace attentile::cpu {

struct LinearCall {
  const CpuLinearPlan& plan;
  const LinearData& data;
  std::byte* workspace;
  const Threads& threads;
};

// Returns whether anything overflowed.
ATTENTILE_IN_EACH_BUILD(bool run_linear_steps(const LinearCall& call, Denormals denormals))

}  // namespace attentile::cpu
