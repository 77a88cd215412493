// The plan of a linear attention call on either kind of device.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "base/staging.hpp"
#include "base/target.hpp"
#include "linear/problem.hpp"
#include "linear/steps.hpp"

namespace attentile {

struct LinearSteps {
  LinearProblem problem;  // with the layouts of stand-ins, where there are any
  SweepTiling tiling;
  WorkspaceLayout reserved;  // what lies before the steps' own buffers
  int64_t workspace_bytes = 0;

  int64_t visit(const LinearData& data, std::byte* workspace, StepRunner& runner) const {
    return for_each_step(problem, tiling, data, workspace, reserved, runner);
  }
};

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

using LinearPlan = std::variant<CpuLinearPlan, GpuLinearPlan>;

LinearPlan plan_call(const LinearProblem& problem, const Target& target);

// Lines of "name: value", each ended by a newline.
std::string describe(const LinearProblem& problem);
std::string describe(const CpuLinearPlan& plan);
std::string describe(const GpuLinearPlan& plan);

}  // namespace attentile
