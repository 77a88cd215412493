#include "linear/cpu/kernels.hpp"
#include "linear/validate.hpp"

namespace attentile {

void run(const ValidatedLinear& call, const CpuLinearPlan& plan, std::byte* workspace,
         const cpu::Threads& threads) {
  call.check_values(in_place);
  const cpu::LinearCall steps{plan, call.data(), workspace, threads};
  const bool overflowed = ATTENTILE_BUILD_FOR(plan.instruction_set, run_linear_steps)(steps);
  if (overflowed && plan.problem.type() != ElementType::float64) rerun_in_float64(steps);
}

}  // namespace attentile
