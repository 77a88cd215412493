// Attention over packed sequences on the CPU.
#pragma once

#include <cstddef>

#include "attention/packed/plan.hpp"
#include "attention/packed/validate.hpp"
#include "base/cpu/runtime/threads.hpp"

namespace attentile::cpu {

void run_varlen(const ValidatedVarlen& call, const CpuVarlenPlan& plan, std::byte* workspace,
                const Threads& threads);

}  // namespace attentile::cpu
