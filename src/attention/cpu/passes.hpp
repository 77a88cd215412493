// The passes around the CPU kernels, for offsets, lengths and pages that have been checked.
#pragma once

#include "attention/packed/plan.hpp"

namespace attentile::cpu {

void append_to_cache(const AttentionProblem& problem, const AttentionData& data);

// Fills in the plan's arrays, and returns the tensors of its dense problem.
AttentionData describe_packed_rows(const AttentionProblem& problem, const AttentionData& data,
                                   const PackedRowsPlan& plan, std::byte* workspace);
void finish_packed_results(const AttentionProblem& problem, const AttentionData& data,
                           const PackedRowsPlan& plan, const std::byte* workspace);

}  // namespace attentile::cpu
