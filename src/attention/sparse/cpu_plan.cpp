#include "attention/sparse/plan.hpp"
#include "base/failure.hpp"

namespace attentile {

CpuSparsePlan plan_for(const SparseAttentionProblem& /*problem*/, const CpuInfo& /*cpu*/) {
  fail(Fault::unsupported, "no CPU kernel takes this call");
}

std::string describe(const CpuSparsePlan& /*plan*/) { return {}; }

void run(const ValidatedSparseAttention& /*call*/, const CpuSparsePlan& /*plan*/,
         std::byte* /*workspace*/, const cpu::Threads& /*threads*/) {}

}  // namespace attentile
