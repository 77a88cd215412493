// Runs the delta rule on the CPU.
#include "delta/cpu/kernels.hpp"
#include "delta/plan.hpp"
#include "delta/validate.hpp"

namespace attentile {

bool run_delta(const CpuDeltaPlan& plan, const DeltaData& data, std::byte* workspace,
               const cpu::Threads& threads) {
  DeltaData written = data;
  for (int index = 0; index < plan.summed_count; ++index) {
    written.*plan.summed[index].data = workspace + plan.summed[index].offset;
  }
  auto* const run_tasks = ATTENTILE_BUILD_FOR(plan.instruction_set, run_delta_tasks);
  return run_tasks({plan, written, data, workspace, threads});
}

void run(const ValidatedDelta& call, const CpuDeltaPlan& plan, std::byte* workspace,
         const cpu::Threads& threads) {
  call.check_values(in_place);
  run_delta(plan, call.data(), workspace, threads);
}

}  // namespace attentile
