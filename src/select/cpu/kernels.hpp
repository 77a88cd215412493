// The entry point that is built once for each instruction set.
#pragma once

#include <cstddef>

#include "base/cpu/runtime/each_build.hpp"
#include "base/cpu/runtime/threads.hpp"
#include "select/cpu_plan.hpp"

namespace attentile::cpu {

struct SelectCall {
  const selection::Problem& problem;
  const selection::CpuPlan& plan;
  std::byte* workspace;
  const Threads& threads;
};

ATTENTILE_IN_EACH_BUILD(void select_keys(const SelectCall& call))

}  // namespace attentile::cpu
