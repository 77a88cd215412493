// Attention over a cache on the CPU.
#pragma once

#include <cstddef>

#include "attention/cached/problem.hpp"
#include "attention/plans/cpu_plan.hpp"
#include "base/cpu/runtime/threads.hpp"

namespace attentile::cpu {

// Checks the lengths and the pages, appends, and attends.
void run_with_cache(const CacheProblem& problem, const CpuAttentionPlan& plan,
                    const CacheData& data, std::byte* workspace, const Threads& threads);

}  // namespace attentile::cpu
