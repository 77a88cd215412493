#include "delta/token_plan.hpp"

namespace attentile {
namespace {

constexpr int64_t kLeastCheckpointBytes = int64_t{64} << 20;

int64_t slices_of(const DeltaProblem& problem) {
  return ceil_div<int64_t>(problem.value_features, delta::kSliceColumns);
}

// Packed tokens that lie outside every sequence need blocks too.
int64_t least_blocks(const DeltaProblem& problem, const GpuInfo& gpu) {
  if (!problem.packed() || problem.value_heads == 0) return 0;
  return smaller<int64_t>(problem.tokens, gpu.multiprocessors);
}

}  // namespace

int64_t delta::token_tasks(const DeltaProblem& problem) {
  return problem.sequences * problem.value_heads * slices_of(problem);
}

TokenPlan plan_token_forward(const DeltaProblem& problem, const GpuInfo& gpu, bool after_chunks) {
  const int resident =
      delta::resident_token_blocks(delta::patches_of(problem.key_features, false)) *
      gpu.multiprocessors;
  TokenPlan plan{larger(delta::token_tasks(problem), least_blocks(problem, gpu))};
  // A server's step may have many short sequences. Other calls usually leave nothing.
  if (after_chunks && !(problem.indexed() && problem.packed())) {
    plan.blocks = smaller<int64_t>(plan.blocks, resident);
    return plan;
  }
  // With more tokens, arithmetic sets the pace.
  const bool waits_for_memory =
      after_chunks || problem.tokens <= (problem.packed() ? problem.sequences : 1);
  if (waits_for_memory) plan.ahead = gpu.multiprocessors;
  return plan;
}

TokenPlan plan_token_backward(const DeltaProblem& problem, const GpuInfo& gpu, int64_t spare_bytes,
                              WorkspaceLayout& workspace) {
  if (problem.value_heads == 0) return {};
  const int64_t slice_bytes = int64_t{delta::patches_of(problem.key_features, true)} *
                              delta::kPatchRows * delta::kSliceColumns * 4;
  const int64_t slices =
      problem.group() * slices_of(problem) * delta::checkpoints_of(problem.tokens) +
      delta::kBatchTokens;
  const int64_t affordable = larger(spare_bytes, kLeastCheckpointBytes) / slice_bytes / slices;
  const int64_t workers =
      smaller(problem.sequences * problem.key_heads,
              clamped<int64_t>(affordable, 1, 2 * int64_t{gpu.multiprocessors}));
  return {.blocks = workers > 0 ? workers : least_blocks(problem, gpu),
          .scratch_offset = workspace.reserve({workers, slices, slice_bytes})};
}

}  // namespace attentile
