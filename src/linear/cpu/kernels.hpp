// The entry points that are built once for each instruction set, and the one that calls them again.
#pragma once

#include "base/cpu/runtime/each_build.hpp"
#include "linear/plan.hpp"

namespace attentile::cpu {

struct LinearCall {
  const CpuLinearPlan& plan;
  const LinearData& data;
  std::byte* workspace;
  const Threads& threads;
};

// Returns whether anything overflowed.
ATTENTILE_IN_EACH_BUILD(bool run_linear_steps(const LinearCall& call))

// Runs the call on float64 copies of its tensors, which it allocates, and replaces the results that
// are not finite.
void rerun_in_float64(const LinearCall& call);

// Of a type that is no wider than float32.
ATTENTILE_IN_EACH_BUILD(float read_linear_element(std::byte* element, ElementType type))
ATTENTILE_IN_EACH_BUILD(void write_linear_element(float value, std::byte* element,
                                                  ElementType type))

}  // namespace attentile::cpu
