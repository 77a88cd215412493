#include "attention/merge/plan.hpp"

#include "base/failure.hpp"

namespace attentile {
namespace {

// Reading this many elements takes about as long as waking a thread.
constexpr int64_t kElementsPerItem = int64_t{1} << 16;
constexpr int64_t kMaxBlocks = int64_t{1} << 20;

}  // namespace

CpuMergePlan plan_for(const MergeProblem& problem, const CpuInfo& cpu) {
  const int64_t rows = ceil_div(kElementsPerItem / problem.parts, problem.features + 16);
  return {.instruction_set = cpu.instruction_set,
          .threads = clamped<int64_t>(ceil_div(problem.rows(), rows), 1, cpu.threads),
          .rows_per_item = rows};
}

GpuMergePlan plan_for(const MergeProblem& problem, const GpuTarget& target) {
  require_gpu_takes(target, "outs[0]", problem.layouts.whole.out.type);
  return {.blocks =
              smaller(ceil_div<int64_t>(problem.rows(), GpuMergePlan::kBlockRows), kMaxBlocks)};
}

std::string describe(const MergeProblem& problem) {
  return concatenate("problem: ", name_of(problem.layouts.whole.out.type), ", ", problem.parts,
                     " parts, ", problem.rows(), " rows, Dv ", problem.features, "\n");
}

std::string describe(const CpuMergePlan& plan) {
  return concatenate("kernel: cpu ", name_of(plan.instruction_set),
                     " merge\ntiles: ", plan.rows_per_item, " rows\nthreads: ", plan.threads, "\n");
}

std::string describe(const GpuMergePlan& plan) {
  return concatenate("kernel: cuda merge\ntiles: ", GpuMergePlan::kBlockRows,
                     " rows\nblocks: ", plan.blocks, "\n");
}

}  // namespace attentile
