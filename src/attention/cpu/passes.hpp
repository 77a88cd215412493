// The passes around the CPU kernels, for offsets, lengths and pages that have been checked.
#pragma once

#include <span>

#include "attention/packed/plan.hpp"
#include "attention/plans/cpu_plan.hpp"
#include "attention/sparse/cpu/given_lists.hpp"
#include "base/cpu/runtime/threads.hpp"

namespace attentile::cpu {

void run_kernels(const AttentionProblem& problem, const CpuAttentionPlan& plan,
                 const AttentionData& data, std::byte* workspace, const Threads& threads,
                 const varlen::Sequences& sequences = {}, const GivenLists* lists = nullptr);

void append_to_cache(const AttentionProblem& problem, const AttentionData& data);

// A plan for each sequence that has queries, of a cache or else of `packed`. They lie in the
// workspace, in the order in which they should run.
std::span<const CpuAttentionPlan> plan_sequences(const AttentionProblem& problem,
                                                 const CpuAttentionPlan& whole,
                                                 const AttentionData& data,
                                                 const varlen::Sequences& packed,
                                                 std::byte* workspace);

// Fills in the plan's arrays, and returns the tensors of its dense problem.
AttentionData describe_packed_rows(const AttentionProblem& problem, const AttentionData& data,
                                   const PackedRowsPlan& plan, std::byte* workspace);
void finish_packed_results(const AttentionProblem& problem, const AttentionData& data,
                           const PackedRowsPlan& plan, const std::byte* workspace);

}  // namespace attentile::cpu
