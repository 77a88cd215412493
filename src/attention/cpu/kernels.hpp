// The entry points that are built once for each instruction set.
#pragma once

#include <cstddef>

#include "attention/cached/cache_index.hpp"
#include "attention/cached/cache_scales.hpp"
#include "attention/packed/sequences.hpp"
#include "attention/plans/cpu_plan.hpp"
#include "attention/problem.hpp"
#include "attention/sparse/cpu/given_lists.hpp"
#include "base/cpu/runtime/each_build.hpp"
#include "base/cpu/runtime/threads.hpp"

namespace attentile::cpu {

// A call with at least one row.
struct AttentionCall {
  const AttentionProblem& problem;
  const CpuAttentionPlan& plan;
  const AttentionData& data;
  std::byte* workspace;
  const Threads& threads;
  const GivenCacheIndex& cache;        // absent, unless k and v are caches
  const varlen::Sequences& sequences;  // absent, unless the problem stands in for packed ones
  const CacheScales& scales;
  const GivenLists* lists;  // null, unless the queries see only listed keys
};

// `plans` are those of the sequences, or just the call's own.
ATTENTILE_IN_EACH_BUILD(void attention_forward(const AttentionCall& call,
                                               const CpuAttentionPlan* plans, int64_t count))
ATTENTILE_IN_EACH_BUILD(void attention_backward(const AttentionCall& call))

}  // namespace attentile::cpu
