#include "products/cpu/run.hpp"

#include "products/cpu/kernels.hpp"

namespace attentile::cpu {

void run_products(const products::CallData& data, const products::CpuPlan& plan,
                  std::byte* workspace, const Threads& threads) {
  auto* const run_product = ATTENTILE_BUILD_FOR(plan.instruction_set, run_product);
  for (size_t i = 0; i < plan.problem.count; ++i) {
    run_product({plan.problem.storage[i].product, plan.blockings[i], data[i], workspace, threads});
  }
}

}  // namespace attentile::cpu
