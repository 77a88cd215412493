// The entry point that is built once for each instruction set.
#pragma once

#include "base/cpu/runtime/each_build.hpp"
#include "delta/cpu_plan.hpp"

namespace attentile::cpu {

struct DeltaCall {
  const CpuDeltaPlan& plan;
  const DeltaData& data;  // with the addresses of parts, where there are any
  const DeltaData& given;
  std::byte* workspace;
  const Threads& threads;
};

// Returns whether anything overflowed.
ATTENTILE_IN_EACH_BUILD(bool run_delta_tasks(const DeltaCall& call))

}  // namespace attentile::cpu
