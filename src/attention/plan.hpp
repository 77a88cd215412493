// The plan of a softmax attention call on either kind of device.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "attention/packed/plan.hpp"
#include "attention/plans/cpu_plan.hpp"
#include "attention/plans/decode_plan.hpp"
#include "attention/plans/gpu_plan.hpp"
#include "attention/problem.hpp"
#include "base/planning.hpp"

namespace attentile {

// The tiled kernels know no lengths. They run packed sequences, and many queries over a cache, as a
// dense problem in which key ranges stand for the lengths. Those ranges come first in the
// workspace: in the tile map, or as a PrefillSequence for each sequence of the cache.
struct DenseStandIn {
  std::optional<AttentionProblem> dense;  // absent if the kernels run the call's own problem
  std::optional<TileMapPlan> tile_map;
  int64_t kernels_offset = 0;  // of their own workspace
};

struct CpuCallPlan : DenseStandIn {
  CpuAttentionPlan kernels;
  int64_t workspace_bytes = 0;
};

struct GpuCallPlan : DenseStandIn {
  std::variant<GpuDecodePlan, GpuAttentionPlan> kernels;
  int64_t workspace_bytes = 0;
};

ATTENTILE_DECLARE_PLANS(ValidatedAttention, AttentionProblem, CpuCallPlan, GpuCallPlan);

}  // namespace attentile
