#include "attention/sparse/plan.hpp"
#include "base/failure.hpp"

namespace attentile {

GpuSparsePlan plan_for(const SparseAttentionProblem& /*problem*/, const GpuTarget& /*target*/) {
  fail(Fault::unsupported, "no GPU kernel takes this call");
}

std::string describe(const GpuSparsePlan& /*plan*/) { return {}; }

void run(const ValidatedSparseAttention& /*call*/, const GpuSparsePlan& /*plan*/,
         std::byte* /*workspace*/, const cuda::Queue& /*queue*/) {}

}  // namespace attentile
