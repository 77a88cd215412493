// The plan of a call of the delta rule on either kind of device.
#pragma once

#include "base/planning.hpp"
#include "delta/cpu_plan.hpp"
#include "delta/gpu_plan.hpp"

namespace attentile {

ATTENTILE_DECLARE_PLANS(ValidatedDelta, DeltaProblem, CpuDeltaPlan, GpuDeltaPlan);

}  // namespace attentile
