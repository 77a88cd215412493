// The plan of attention over a cache on either kind of device.
#pragma once

#include <cstdint>
#include <string>
#include <variant>

#include "attention/cached/problem.hpp"
#include "attention/plans/cpu_plan.hpp"
#include "attention/plans/decode_plan.hpp"
#include "attention/plans/gpu_plan.hpp"
#include "base/target.hpp"

namespace attentile {

// Many queries are a dense call, in which key ranges stand for the lengths.
struct GpuPrefillPlan {
  GpuAttentionPlan dense;
  int64_t sequences_offset = 0;  // of a PrefillSequence for each
  int64_t workspace_bytes = 0;
};

using CachePlan = std::variant<CpuAttentionPlan, GpuDecodePlan, GpuPrefillPlan>;

CachePlan plan_call(const CacheProblem& problem, const Target& target);

// Lines of "name: value", each ended by a newline.
std::string describe(const CacheProblem& problem);
std::string describe(const GpuPrefillPlan& plan);

}  // namespace attentile
