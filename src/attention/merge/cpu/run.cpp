#include "attention/merge/cpu/run.hpp"

#include "attention/merge/cpu/kernels.hpp"

namespace attentile::cpu {

void run_merge(const MergeProblem& problem, const CpuMergePlan& plan, const MergeData& data,
               const Threads& threads) {
  auto* const merge_rows = ATTENTILE_BUILD_FOR(plan.instruction_set, merge_rows);
  const int64_t rows = problem.rows();
  const int64_t step = plan.rows_per_item;
  for_each_item(threads, plan.threads, ceil_div(rows, step), [&](int64_t /*worker*/, int64_t at) {
    merge_rows(problem, data, {at * step, smaller((at + 1) * step, rows)});
  });
}

}  // namespace attentile::cpu
