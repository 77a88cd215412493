// The entry point that is built once for each instruction set.
#pragma once

#include "base/cpu/runtime/each_build.hpp"
#include "products/plan.hpp"

namespace attentile::cpu {

struct ProductCall {
  const products::Product& product;
  const products::CpuBlocking& blocking;
  const products::ProductData& data;
  std::byte* workspace;
  const Threads& threads;
};

ATTENTILE_IN_EACH_BUILD(void run_product(const ProductCall& call))

}  // namespace attentile::cpu
