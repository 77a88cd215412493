// The plan of a softmax attention call on either kind of device.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "attention/cached/prologue.hpp"
#include "attention/packed/plan.hpp"
#include "attention/plans/cache_plan.hpp"
#include "attention/plans/cpu_plan.hpp"
#include "attention/plans/decode_plan.hpp"
#include "attention/plans/gpu_plan.hpp"
#include "attention/plans/latent_plan.hpp"
#include "attention/problem.hpp"
#include "base/planning.hpp"

namespace attentile {

struct CpuCallPlan {
  std::optional<PackedRowsPlan> packed;
  CpuAttentionPlan kernels;
  int64_t kernels_offset = 0;  // of their own workspace
  int64_t workspace_bytes = 0;
};

// The tile map of packed sequences comes first in the workspace. So does a PrefillSequence for each
// sequence of a cache, if the dense kernels run the call with key ranges that stand for the
// lengths.
struct GpuCallPlan {
  CachePrologue prologue;  // all below is planned for its narrowed problem, and after its bytes
  std::optional<TileMapPlan> tile_map;
  std::optional<AttentionProblem> dense;  // absent if the kernels run the call's own problem
  std::variant<GpuDecodePlan, GpuAttentionPlan, GpuCachePlan, LatentPlan> kernels;
  int64_t kernels_offset = 0;  // of their own workspace
  int64_t workspace_bytes = 0;
};

ATTENTILE_DECLARE_PLANS(ValidatedAttention, AttentionProblem, CpuCallPlan, GpuCallPlan);

}  // namespace attentile
