// The tangent kernels' entry point, which is built once for each instruction set.
#pragma once

#include "attention/cpu/kernels.hpp"
#include "attention/tangent/cpu_plan.hpp"
#include "attention/tangent/problem.hpp"

namespace attentile::cpu {

// A call with at least one row.
struct TangentCall {
  AttentionCall primal;
  AttentionCall tangent;
  const CpuTangentPlan& plan;
  const ScoreOperands<Layout>& score_layouts;
  const ScoreOperands<void*>& score_data;
  int64_t first_query;
};

ATTENTILE_IN_EACH_BUILD(void attention_tangent(const TangentCall& call))

}  // namespace attentile::cpu
