#include "attention/sparse/query_major_plan.hpp"

#include <climits>

#include "base/failure.hpp"
#include "base/planning.hpp"

namespace attentile {
namespace {

using Plan = QueryMajorSparsePlan;
using gathered_tiles::kRows;

// Into as many parts as run at once, while a part reads more than it writes.
int64_t count_parts(const SparseAttentionProblem& problem, const GpuInfo& gpu, const Plan& plan,
                    int64_t tiles) {
  constexpr int64_t kLeastKeysPerRow = 4;
  const int64_t resident =
      int64_t{gpu.multiprocessors} * Plan::kForwardTiles.at(plan.tiles).resident_blocks;
  const int64_t least_keys =
      clamped<int64_t>(kLeastKeysPerRow * list_rows(problem), kRows, kLeastKeysPerRow * kRows);
  // A second round of few blocks would leave most of the card idle for as long as the first took.
  const int64_t wanted = tiles <= resident ? resident / tiles : ceil_div(3 * resident, tiles);
  return smaller(wanted, list_positions(problem) / least_keys);
}

}  // namespace

Objection query_major_objection(const SparseAttentionProblem& problem, const GpuTarget& target) {
  const AttentionProblem& dense = problem.dense;
  if (Objection found = gathered_tiles::objection(dense)) return found;
  if (work_of(dense.batch.count(), dense.query_heads / problem.group_heads(),
              problem.query_blocks(), ceil_div<int64_t>(list_rows(problem), kRows)) > INT_MAX) {
    return Objection("the call has too many lists");
  }
  // The portable kernels then gather rows for dK and dV, which costs less than the additions here.
  if (target.forced_family != "sm90" && dense.pass == Pass::backward &&
      problem.lists.block_keys >= 16 && list_rows(problem) <= 16) {
    return Objection("a list serves few rows, and names blocks of keys");
  }
  return {};
}

QueryMajorSparsePlan plan_query_major(const SparseAttentionProblem& problem, const GpuInfo& gpu,
                                      SparseCommonPlan& common, WorkspaceLayout& workspace) {
  const AttentionProblem& dense = problem.dense;
  Plan plan{dense.pass == Pass::forward, 0, {problem, kRows}};
  if (!plan.forward) {
    plan.tiles = gathered_tiles::narrow_backward_tiles(dense);
    common.sums_keys = true;
    return plan;
  }
  while (Plan::kForwardTiles.at(plan.tiles).value_features < dense.value_features) ++plan.tiles;
  const int64_t tiles = count_lists(problem, common) * plan.tiling.row_tiles;
  plan.tiling.split(problem, common, count_parts(problem, gpu, plan, tiles), kRows, workspace);
  // Decoding reads each key once. Far past the size of the cache, saying so no longer helps.
  const double bytes = work_of(tiles, list_positions(problem),
                               dense.key_features + dense.value_features, size_of(dense.type()));
  plan.evicts_first =
      problem.query_blocks() * plan.tiling.row_tiles == 1 && bytes <= work_of(4, gpu.l2_bytes);
  return plan;
}

std::string describe(const QueryMajorSparsePlan& plan) {
  std::string text = "kernel: cuda sm90 (query-major)\n";
  if (plan.tiling.splits > 1) text += concatenate("each list: ", plan.tiling.splits, " parts\n");
  return text;
}

}  // namespace attentile
