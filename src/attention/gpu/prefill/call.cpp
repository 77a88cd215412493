#include "attention/gpu/prefill/call.hpp"

#include "attention/capabilities.hpp"

namespace attentile::cuda::prefill {
namespace {

WorkList list_in(std::byte* workspace, const PrefillPlan& plan) {
  return {reinterpret_cast<ListTotals*>(workspace + plan.totals_offset),
          reinterpret_cast<ListedTiles*>(workspace + plan.entries_offset)};
}

NumberedRows numbered_rows(const RowUnits& units, const void* data, int64_t features) {
  return {units, static_cast<const char*>(data), static_cast<int>(features)};
}

Divisor divisor(int64_t value) { return Divisor(static_cast<int>(value)); }

}  // namespace

Listing listing_of(const AttentionProblem& problem, const PrefillPlan& plan,
                   const AttentionData& data, std::byte* workspace) {
  return {list_in(workspace, plan),
          plan.tiling,
          problem.band,
          problem.query_offset,
          {static_cast<const int32_t*>(data.query_offsets),
           {.batch = problem.layouts.query_offsets.batch[0]}}};
}

Call call_of(const AttentionProblem& problem, const PrefillPlan& plan, const AttentionData& data,
             std::byte* workspace) {
  const CommonGpuPlan whole_batch;
  const LaunchArguments args{problem, whole_batch, data, workspace, nullptr, {}, 0, nullptr};
  const AttentionLayouts& layouts = problem.layouts;
  const WorkList list = list_in(workspace, plan);
  const bool paged = problem.key_source == KeySource::pages;
  return {.list = list,
          .tiling = plan.tiling,
          .group_heads = Divisor(plan.tiling.group_heads),
          .page_size = divisor(paged ? problem.page_size : problem.keys),
          .heads_per_key_head = divisor(problem.query_heads / problem.key_heads),
          .heads_per_value_head = divisor(problem.query_heads / problem.value_heads),
          .type = problem.type(),
          .float8 = layouts.k.type == ElementType::float8,
          .q = numbered_rows(plan.q, data.q, problem.key_features),
          .k = numbered_rows(plan.k, data.k, problem.key_features),
          .v = numbered_rows(plan.v, data.v, problem.value_features),
          .cache = cache_index(problem, data),
          .outer_count = static_cast<uint32_t>(paged ? problem.pages : problem.batch.count()),
          .scales = cache_scales(problem, data),
          .band = problem.band,
          .modifiers = args.modifiers(),
          .modified = modifies_scores(problem) || !scale_folds(problem.scale),
          .out = {args.rows(data.out, layouts.out, problem.value_features), {&list.totals->alarm}},
          .lse = args.statistics().lse,
          .part_results = workspace + plan.part_results_offset,
          .part_statistics = args.scratch<PartStatistics>(plan.part_statistics_offset)};
}

}  // namespace attentile::cuda::prefill
