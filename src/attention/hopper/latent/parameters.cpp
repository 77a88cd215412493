#include "attention/hopper/latent/parameters.hpp"

#include "attention/capabilities.hpp"
#include "base/cuda/runtime/tensor_map.hpp"

namespace attentile::cuda::hopper::latent {

RowSource row_source(const LaunchArguments& args, const Layout& layout, const void* data,
                     int64_t features) {
  const int64_t bytes = size_of(layout.type);
  const RowStrides strides = args.strides(layout);
  return {static_cast<const char*>(data),
          {strides.batch * bytes, strides.head * bytes, strides.row * bytes},
          static_cast<int>(features * bytes)};
}

void launch(const AttentionProblem& problem, const LatentPlan& plan, const AttentionData& data,
            std::byte* workspace, void* stream) {
  CommonGpuPlan whole_batch;
  whole_batch.items = problem.batch.count();
  const LaunchArguments args{problem, whole_batch, data, workspace, stream, {}, 0, nullptr};
  const AttentionLayouts& layouts = problem.layouts;
  const auto heads = static_cast<int>(problem.group_heads());
  const bool paged = problem.key_source == KeySource::pages;
  const int64_t outer_size = paged ? problem.pages : problem.batch.count();
  const int64_t page_size = paged ? problem.page_size : problem.keys;
  const RowMap key_map(outer_size, problem.key_heads, page_size, problem.key_features,
                       args.strides(layouts.k), size_of(layouts.k.type), plan.box_rows);
  const Parameters parameters{
      .key_map = plan.box_rows > 0 ? encode_tensor_map(data.k, key_map) : CUtensorMap{},
      .plan = plan,
      .team_blocks = Divisor(plan.team_blocks),
      .group_heads = Divisor(heads),
      .page_size = Divisor(static_cast<int>(page_size)),
      .outer_size = static_cast<unsigned>(smaller(outer_size, int64_t{1} << 31)),
      .items = args.items(),
      .groups = static_cast<int>(problem.key_heads),
      .queries = static_cast<int>(problem.queries),
      .new_keys = static_cast<int>(smaller(problem.new_keys, problem.keys + 1)),
      .task_queries = ceil_div(plan.team_blocks * LatentPlan::kRows, heads),
      .keys = static_cast<int>(problem.keys),
      .key_features = static_cast<int>(problem.key_features),
      .value_features = static_cast<int>(problem.value_features),
      .float8 = layouts.k.type == ElementType::float8,
      .batch_invariant = problem.batch_invariant,
      .modified = modifies_scores(problem) || !scale_folds(problem.scale),
      .q = row_source(args, layouts.q, data.q, problem.key_features),
      .k = row_source(args, layouts.k, data.k, problem.key_features),
      .cache = cache_index(problem, data),
      .scales = cache_scales(problem, data),
      .band = problem.band,
      .query_offset = problem.has_cache() && problem.aligns_ends ? 0 : problem.query_offset,
      .query_offsets = args.view<const int32_t>(data.query_offsets, layouts.query_offsets),
      .modifiers = args.modifiers(),
      .out = args.numbers(data.out, layouts.out),
      .statistics = args.statistics(),
      .reports = workspace,
      .partials = args.scratch<float>(plan.partials_offset)};
  launch_attend(parameters, stream);
  launch_join(parameters, stream);
}

}  // namespace attentile::cuda::hopper::latent
