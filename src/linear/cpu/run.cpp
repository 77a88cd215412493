#include "linear/cpu/run.hpp"

#include "linear/cpu/float64_rerun.hpp"
#include "linear/cpu/kernels.hpp"
#include "linear/values.hpp"

namespace attentile::cpu {

void run_linear_attention(const ValidatedLinear& call, const CpuLinearPlan& plan,
                          std::byte* workspace, const Threads& threads) {
  check_values(call,
               [](const Argument& tensor) { return static_cast<std::byte*>(tensor.view().data); });
  auto* const run_steps = ATTENTILE_BUILD_FOR(plan.instruction_set, run_linear_steps);
  const LinearData& data = call.data();
  const LinearCall steps{plan, data, workspace, threads};
  const bool overflowed = run_steps(steps);
  if (overflowed && plan.problem.type() != ElementType::float64) rerun_in_float64(steps);
}

}  // namespace attentile::cpu
