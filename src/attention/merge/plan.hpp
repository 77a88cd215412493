// How partial attention is merged on either kind of device.
#pragma once

#include "attention/merge/problem.hpp"
#include "base/planning.hpp"

namespace attentile {

struct CpuMergePlan {
  InstructionSet instruction_set = InstructionSet::baseline;
  int64_t threads = 1;
  int64_t rows_per_item = 1;
  int64_t workspace_bytes = 0;
};

// A row has one thread for each part that there could be.
struct GpuMergePlan {
  static constexpr int kBlockRows = 32;

  int64_t blocks = 0;
  int64_t workspace_bytes = 0;
};

ATTENTILE_DECLARE_PLANS(ValidatedMerge, MergeProblem, CpuMergePlan, GpuMergePlan);

}  // namespace attentile
