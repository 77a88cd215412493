// The entry point that is built once for each instruction set.
#pragma once

#include <cstddef>

#include "base/cpu/runtime/each_build.hpp"
#include "base/cpu/runtime/threads.hpp"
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

// Of a type that is no wider than float32.
ATTENTILE_IN_EACH_BUILD(float read_linear_element(std::byte* element, ElementType type))
ATTENTILE_IN_EACH_BUILD(void write_linear_element(float value, std::byte* element,
                                                  ElementType type))

}  // namespace attentile::cpu
