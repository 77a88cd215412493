// The plan of a call for attention's tangents on either kind of device.
#pragma once

#include "attention/tangent/cpu_plan.hpp"
#include "attention/tangent/gpu_plan.hpp"
#include "attention/tangent/problem.hpp"
#include "base/planning.hpp"

namespace attentile {

ATTENTILE_DECLARE_PLANS(ValidatedTangent, TangentProblem, CpuTangentPlan, GpuTangentPlan);

}  // namespace attentile
