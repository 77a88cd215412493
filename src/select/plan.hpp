// The plan of a call that selects keys, on either kind of device.
#pragma once

#include "base/planning.hpp"
#include "select/cpu_plan.hpp"
#include "select/gpu_plan.hpp"

namespace attentile::selection {

ATTENTILE_DECLARE_PLANS(Validated, Problem, CpuPlan, GpuPlan);

}  // namespace attentile::selection
