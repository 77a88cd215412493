#include "delta/plan.hpp"

namespace attentile {

GpuDeltaPlan plan_for(const DeltaProblem& /*problem*/, const GpuTarget& /*target*/) {
  fail(Fault::unsupported, "no GPU kernel takes the delta rule");
}

std::string describe(const GpuDeltaPlan& /*plan*/) { return {}; }

}  // namespace attentile
