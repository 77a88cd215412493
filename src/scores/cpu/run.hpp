// Sparse scores on the CPU.
#pragma once

#include <cstddef>

#include "base/cpu/runtime/threads.hpp"
#include "scores/plan.hpp"
#include "scores/validate.hpp"

namespace attentile::cpu {

void run_sparse_scores(const sparse_scores::Validated& call, const sparse_scores::CpuPlan& plan,
                       std::byte* workspace, const Threads& threads);

}  // namespace attentile::cpu
