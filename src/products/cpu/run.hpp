// Products on the CPU.
#pragma once

#include <cstddef>

#include "base/cpu/runtime/threads.hpp"
#include "products/plan.hpp"

namespace attentile::cpu {

void run_products(const products::CallData& data, const products::CpuPlan& plan,
                  std::byte* workspace, const Threads& threads);

}  // namespace attentile::cpu
