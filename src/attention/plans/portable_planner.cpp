#include "attention/plans/portable_planner.hpp"

#include "attention/capabilities.hpp"

namespace attentile {

bool PortablePlanner::needs_general_kernels(const AttentionProblem& problem) {
  return modifies_scores(problem) || problem.layouts.grad_weights.present() ||
         !scale_folds(problem.scale);
}

int PortablePlanner::checked_count(int64_t count) {
  if (count > INT_MAX) {
    fail(Fault::unsupported, "a kernel would have ", count, " tiles; the limit is 2^31 - 1");
  }
  return static_cast<int>(count);
}

PortableSplits PortablePlanner::splits() {
  PortableSplits all{
      split(layouts_.q, problem_.query_heads, problem_.queries, problem_.key_features),
      split(layouts_.k, problem_.key_heads, problem_.keys, problem_.key_features),
      split(layouts_.v, problem_.value_heads, problem_.keys, problem_.value_features),
      {}};
  if (problem_.pass == Pass::backward) {
    all.grad_out =
        split(layouts_.grad_out, problem_.query_heads, problem_.queries, problem_.value_features);
  }
  return all;
}

// Uneven tiles go longest first, over as many heads as the L2 cache has room for.
PortableLaunch PortablePlanner::launch(int index, const PortableTiles& tiles, int64_t columns,
                                       const Workload& work) const {
  const bool items_share_bias = layouts_.bias.present() &&
                                layouts_.bias.batch[common_.batch_axis] == 0 &&
                                layouts_.bias.row != 0;
  int64_t section = items_share_bias ? common_.items : work.heads_per_stream;
  if (has_uneven_tiles(problem_)) {
    const int64_t rows_in_cache = gpu_.l2_bytes / 3 / larger<int64_t>(problem_.key_bytes(), 1);
    section *= larger<int64_t>(rows_in_cache / larger<int64_t>(work.passing_rows, 1), 1);
  }
  const PortableLaunch result{
      index,
      tiles.products(),
      tiles.kept,
      static_cast<int>(ceil_div<int64_t>(columns, tiles.features)),
      {static_cast<int>(common_.items), static_cast<int>(work.heads),
       static_cast<int>(count_tiles(problem_, work.kept_rows, tiles.kept)),
       static_cast<int>(smaller(section, common_.items * work.heads)), items_share_bias}};
  checked_count(result.blocks());
  return result;
}

PortableSplit PortablePlanner::split(const Layout& layout, int64_t heads, int64_t rows,
                                     int64_t columns) {
  constexpr int64_t kVectorHalves = 8;
  if (!layout.present()) return {.items = 0};
  PortableSplit plan{layout.batch[common_.batch_axis] == 0 ? 1 : common_.items,
                     layout.head == 0 ? 1 : heads, rows, round_up(columns, kVectorHalves)};
  plan.halves_offset =
      workspace_.reserve({plan.items, plan.heads, rows, plan.columns, 2 * sizeof(uint16_t)});
  plan.magnitudes_offset = workspace_.reserve({plan.items, plan.heads, rows, sizeof(float)});
  return plan;
}

}  // namespace attentile
