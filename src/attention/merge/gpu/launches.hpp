// The kernel that merges partial attention, forward and backward.
#pragma once

#include "attention/merge/plan.hpp"

namespace attentile::cuda {

void launch_merge(const MergeProblem& problem, const MergeData& data, int64_t blocks, void* stream);

}  // namespace attentile::cuda
