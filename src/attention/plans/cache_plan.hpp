// Which of the GPU's kernels take the sequences of a call over a cache.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "attention/plans/decode_plan.hpp"
#include "attention/plans/prefill_plan.hpp"

namespace attentile {

// If it has both kernels, each sequence goes to one of them by its number of queries.
struct GpuCachePlan {
  std::optional<PrefillPlan> prefill;
  std::optional<GpuDecodePlan> decode;
  int64_t decode_offset = 0;  // of that kernel's workspace
  int64_t workspace_bytes = 0;
};

// Whether the dense kernels should run the call, with key ranges that stand for the lengths.
bool suits_dense_kernels(const AttentionProblem& problem, const GpuTarget& target);

// Throws, with the reason, if some sequences have no kernel.
GpuCachePlan plan_gpu_cache(const AttentionProblem& problem, const GpuTarget& target);

std::string describe(const GpuCachePlan& plan);

}  // namespace attentile
