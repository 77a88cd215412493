// The plan of a call of attention to listed keys, on either kind of device.
#pragma once

#include "attention/sparse/cpu_plan.hpp"
#include "attention/sparse/gpu_plan.hpp"
#include "attention/sparse/problem.hpp"
#include "base/planning.hpp"

namespace attentile {

ATTENTILE_DECLARE_PLANS(ValidatedSparseAttention, SparseAttentionProblem, CpuSparsePlan,
                        GpuSparsePlan);

}  // namespace attentile
