// Softmax attention on the CPU, forward and backward.
#pragma once

#include <cstddef>

#include "attention/cached/cache_index.hpp"
#include "attention/plans/cpu_plan.hpp"
#include "attention/problem.hpp"
#include "base/cpu/runtime/threads.hpp"

namespace attentile::cpu {

// `workspace` holds plan.workspace_bytes, aligned to kWorkspaceAlignment, with any contents.
// A `cache` is for the forward pass, and its values must have been checked.
void run_attention(const AttentionProblem& problem, const CpuAttentionPlan& plan,
                   const AttentionData& data, std::byte* workspace, const Threads& threads,
                   const CacheIndex& cache = {});

}  // namespace attentile::cpu
