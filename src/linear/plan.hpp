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

class ValidatedLinear;

CpuLinearPlan plan_for(const LinearProblem& problem, const CpuInfo& cpu);
GpuLinearPlan plan_for(const LinearProblem& problem, const GpuTarget& target);
std::string describe(const LinearProblem& problem);
std::string describe(const CpuLinearPlan& plan);
std::string describe(const GpuLinearPlan& plan);
void run(const ValidatedLinear& call, const CpuLinearPlan& plan, std::byte* workspace,
         const cpu::Threads& threads);
void run(const ValidatedLinear& call, const GpuLinearPlan& plan, std::byte* workspace,
         const cuda::Queue& queue);

}  // namespace attentile
