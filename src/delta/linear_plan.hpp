// How linear attention's options reach kernels that know only the delta rule without a correction.
#pragma once

#include <cstdint>

#include "base/workspace.hpp"
#include "delta/problem.hpp"

namespace attentile {

// Each tensor that an option changes has a stand-in in the workspace, with one head for each query
// head. The inputs are copied to theirs before the kernels run, and the results from theirs after.
struct LinearStandIns {
  DeltaProblem given;
  DeltaOperands<Layout> layouts;  // absent where the kernels use the caller's tensor
  DeltaOperands<int64_t> offsets;
  int64_t heads = 0;
  bool has_sums = false;  // v and the states have one more feature

  // Turns the problem into one without options.
  LinearStandIns(DeltaProblem& problem, WorkspaceLayout& workspace);

  static bool needed_by(const DeltaProblem& problem);
};

}  // namespace attentile
