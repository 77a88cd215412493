// How an attention call runs on a GPU's tiled kernels: their family, and the copies around them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "attention/capabilities.hpp"
#include "attention/plans/gpu_common_plan.hpp"
#include "attention/plans/hopper_plan.hpp"
#include "attention/plans/portable_plan.hpp"
#include "attention/plans/short_plan.hpp"
#include "attention/plans/unfused_plan.hpp"
#include "attention/problem.hpp"
#include "base/staging.hpp"

namespace attentile {

struct StagedOperand {
  const char* name;
  void* AttentionData::*data;
  Staging staging;
};

struct GpuAttentionPlan {
  explicit GpuAttentionPlan(const AttentionProblem& problem) : staged(problem) {}

  // The problem as the kernels see it: with padded feature sizes, and the layouts of stand-ins.
  AttentionProblem staged;
  std::vector<StagedOperand> copies;
  // Where the row statistics go if the weights need them and the caller does not.
  std::optional<int64_t> row_stats_offset;

  std::optional<CommonGpuPlan> common;  // absent if the call has no query
  std::optional<HopperAttentionPlan> hopper;
  std::optional<ShortPlan> short_rows;
  // All the kernels, or after Hopper's only those of plan_portable_score_results.
  std::optional<PortableAttentionPlan> portable;
  Objection hopper_declined;
  std::optional<UnfusedPlan> unfused;
  int64_t workspace_bytes = 0;
};

// For a problem that has rows. A forced family keeps to its tiled kernels.
bool takes_short_kernels(const AttentionProblem& problem, const GpuTarget& target);

// For a problem within the GPU's limits. Throws, with the reason, if no family takes it.
GpuAttentionPlan plan_gpu_attention(const AttentionProblem& problem, const GpuTarget& target);

// Throws, with the reason, if they are forced and decline.
bool takes_unfused_kernels(const AttentionProblem& problem, const GpuTarget& target);

std::string describe(const GpuAttentionPlan& plan);

}  // namespace attentile
