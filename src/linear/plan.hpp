// The plan of a linear attention call on either kind of device.
#pragma once

#include <optional>
#include <vector>

#include "base/planning.hpp"
#include "base/staging.hpp"
#include "delta/plan.hpp"
#include "linear/problem.hpp"
#include "linear/steps.hpp"

namespace attentile {

// With a decay for each feature, the delta rule's kernels run in place of the steps.

// The workspace starts with each worker's scratch memory. A packed call runs one sequence at a
// time, and its steps are those of a sequence that has all the tokens.
struct CpuLinearPlan : LinearSteps {
  InstructionSet instruction_set = InstructionSet::baseline;
  int64_t scratch_bytes = 0;
  std::optional<CpuDeltaPlan> by_feature;
};

struct GpuLinearPlan : LinearSteps {
  struct StagedInput {
    const char* name;
    void* LinearData::*data;
    Staging staging;
  };

  std::optional<GpuDeltaPlan> by_feature;
  std::vector<StagedInput> copies;
  const char* hopper_objection = nullptr;  // null if those kernels run

  bool hopper() const { return hopper_objection == nullptr; }
};

ATTENTILE_DECLARE_PLANS(ValidatedLinear, LinearProblem, CpuLinearPlan, GpuLinearPlan);

}  // namespace attentile
