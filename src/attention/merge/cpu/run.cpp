#include "attention/merge/cpu/kernels.hpp"
#include "attention/merge/plan.hpp"
#include "attention/merge/validate.hpp"

namespace attentile {

void run(const ValidatedMerge& call, const CpuMergePlan& plan, std::byte* /*workspace*/,
         const cpu::Threads& threads) {
  auto* const merge_rows = ATTENTILE_BUILD_FOR(plan.instruction_set, merge_rows);
  const int64_t rows = call.problem().rows();
  const int64_t step = plan.rows_per_item;
  for_each_item(threads, plan.threads, ceil_div(rows, step), [&](int64_t /*worker*/, int64_t at) {
    merge_rows(call.problem(), call.data(), {at * step, smaller((at + 1) * step, rows)});
  });
}

}  // namespace attentile
