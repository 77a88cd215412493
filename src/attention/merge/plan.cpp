#include "attention/merge/plan.hpp"

#include "attention/plans/cpu_plan.hpp"
#include "base/failure.hpp"

namespace attentile {
namespace {

// Reading this many elements takes about as long as waking a thread.
constexpr int64_t kElementsPerItem = int64_t{1} << 16;
constexpr int64_t kMaxBlocks = int64_t{1} << 20;

}  // namespace

std::variant<CpuMergePlan, GpuMergePlan> plan_call(const MergeProblem& problem,
                                                   const Target& target) {
  if (const auto* cpu = std::get_if<CpuInfo>(&target)) {
    const int64_t rows = ceil_div(kElementsPerItem / problem.parts, problem.features + 16);
    return CpuMergePlan{
        .instruction_set = cpu->instruction_set,
        .threads = clamped<int64_t>(ceil_div(problem.rows(), rows), 1, cpu->threads),
        .rows_per_item = rows};
  }
  if (problem.layouts.whole.out.type == ElementType::float64) {
    fail(Fault::unsupported, "no GPU kernel takes this call: outs[0] is float64; ",
         "expected float32, float16 or bfloat16");
  }
  return GpuMergePlan{
      .blocks = smaller(ceil_div<int64_t>(problem.rows(), GpuMergePlan::kBlockRows), kMaxBlocks)};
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
