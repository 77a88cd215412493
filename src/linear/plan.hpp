// The plan of a linear attention call on either kind of device.
#pragma once

#include <vector>

#include "base/planning.hpp"
#include "base/staging.hpp"
#include "linear/problem.hpp"
#include "linear/steps.hpp"

namespace attentile {

// The workspace starts with each worker's scratch memory.
struct CpuLinearPlan : LinearSteps {
  InstructionSet instruction_set = InstructionSet::baseline;
  int64_t scratch_bytes = 0;
};

struct GpuLinearPlan : LinearSteps {
  struct StagedInput {
    const char* name;
    void* LinearData::*data;
    Staging staging;
  };

  std::vector<StagedInput> copies;
  const char* hopper_objection = nullptr;  // null if those kernels run

  bool hopper() const { return hopper_objection == nullptr; }
};

ATTENTILE_DECLARE_PLANS(ValidatedLinear, LinearProblem, CpuLinearPlan, GpuLinearPlan);

}  // namespace attentile
