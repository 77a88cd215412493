// Merging partial attention on a GPU, forward and backward.
#pragma once

#include "attention/merge/plan.hpp"
#include "base/cuda/runtime/device.hpp"

namespace attentile::cuda {

void run_merge(const MergeProblem& problem, const GpuMergePlan& plan, const MergeData& data,
               const Queue& queue);

}  // namespace attentile::cuda
