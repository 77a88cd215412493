#include "products/cpu/kernels.hpp"
#include "products/validate.hpp"

namespace attentile::products {

void run(const Validated& call, const CpuPlan& plan, std::byte* workspace,
         const cpu::Threads& threads) {
  auto* const run_product = ATTENTILE_BUILD_FOR(plan.instruction_set, run_product);
  for (size_t i = 0; i < plan.problem.count; ++i) {
    run_product(
        {plan.problem.storage[i].product, plan.blockings[i], call.data()[i], workspace, threads});
  }
}

}  // namespace attentile::products
