// Merging partial attention on the CPU, forward and backward.
#pragma once

#include "attention/merge/plan.hpp"
#include "base/cpu/runtime/threads.hpp"

namespace attentile::cpu {

void run_merge(const MergeProblem& problem, const CpuMergePlan& plan, const MergeData& data,
               const Threads& threads);

}  // namespace attentile::cpu
