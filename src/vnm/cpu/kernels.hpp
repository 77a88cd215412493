// The entry point that is built once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cpu/runtime/each_build.hpp"
#include "base/cpu/runtime/threads.hpp"
#include "vnm/product.hpp"

namespace attentile::cpu {

struct VnmProductCall {
  const vnm::Product& product;
  std::byte* scratch;
  int64_t workers;
  const Threads& threads;
};

ATTENTILE_IN_EACH_BUILD(void run_vnm_product(const VnmProductCall& call))

}  // namespace attentile::cpu
