#include "select/cpu/kernels.hpp"
#include "select/plan.hpp"
#include "select/validate.hpp"

namespace attentile::selection {

void run(const Validated& call, const CpuPlan& plan, std::byte* workspace,
         const cpu::Threads& threads) {
  if (call.problem().empty()) return;
  ATTENTILE_BUILD_FOR(plan.instruction_set, select_keys)
  ({call.problem(), plan, workspace, threads});
}

}  // namespace attentile::selection
