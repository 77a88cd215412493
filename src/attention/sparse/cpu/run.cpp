// Runs a planned call of attention to listed keys on the CPU.
#include "attention/cpu/passes.hpp"
#include "attention/sparse/plan.hpp"
#include "attention/sparse/validate.hpp"
#include "attention/sparse/values.hpp"

namespace attentile {

void run(const ValidatedSparseAttention& call, const CpuSparsePlan& plan, std::byte* workspace,
         const cpu::Threads& threads) {
  const SparseAttentionProblem& problem = call.problem();
  const SparseAttentionData& data = call.data();
  check_indices(problem, data.indices);
  const cpu::GivenLists lists{
      problem.lists, plan.lists, {data.indices, problem.lists.indices.type == ElementType::int64}};
  cpu::run_kernels(problem.dense, plan.kernels, data.dense, workspace, threads, {}, &lists);
}

}  // namespace attentile
