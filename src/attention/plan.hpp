// The plan of a softmax attention call on either kind of device.
#pragma once

#include <string>
#include <variant>

#include "attention/plans/cpu_plan.hpp"
#include "attention/plans/decode_plan.hpp"
#include "attention/plans/gpu_plan.hpp"
#include "attention/problem.hpp"
#include "base/target.hpp"

namespace attentile {

using AttentionPlan = std::variant<CpuAttentionPlan, GpuAttentionPlan, GpuDecodePlan>;

AttentionPlan plan_call(const AttentionProblem& problem, const Target& target);

// Lines of "name: value", each ended by a newline. `own_offsets` leaves out the query offset,
// for a call whose sequences each have their own.
std::string describe(const AttentionProblem& problem, bool own_offsets = false);

}  // namespace attentile
