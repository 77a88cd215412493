#include "attention/decode/parameters.hpp"

#include "attention/gpu/batch_slices.hpp"
#include "base/cuda/runtime/check.hpp"

namespace attentile::cuda::decode {
namespace {

RowSource row_source(const Layout& layout, int batch_axis, const void* data, int64_t features,
                     int64_t heads_served, bool in_vectors) {
  const int64_t bytes = size_of(layout.type);
  return {.data = static_cast<const char*>(data),
          .strides = {layout.batch[batch_axis] * bytes, layout.head * bytes, layout.row * bytes},
          .column = layout.column,
          .features = static_cast<int>(features),
          .heads_served = Divisor(static_cast<int>(heads_served)),
          .in_vectors = in_vectors};
}

void launch_slice(const LaunchArguments& args, const GpuDecodePlan& plan,
                  const int* busy_multiprocessors) {
  const AttentionProblem& problem = args.problem;
  const AttentionData& data = args.data;
  const CacheIndex cache = cache_index(problem, data);
  const AttentionOperands<Layout>& layouts = problem.layouts;
  const int64_t heads = problem.query_heads;
  const Parameters parameters{
      .tiles = plan.tiles,
      .chunks = plan.chunks,
      .blocks = Divisor(static_cast<int>(plan.blocks)),
      .item_blocks = Divisor(plan.tiles.tasks(plan.most_queries) * larger(plan.cluster, 1)),
      .group_heads = Divisor(plan.tiles.group_heads),
      .page_size = Divisor(static_cast<int>(larger<int64_t>(
          cache.paged() ? smaller(cache.page_size, problem.keys) : problem.keys, 1))),
      .pages = static_cast<unsigned>(cache.paged() ? smaller(cache.pages, int64_t{1} << 31)
                                                   : args.items()),
      .paged = cache.paged(),
      .items = args.items(),
      .queries = static_cast<int>(problem.queries),
      .most_queries = plan.most_queries,
      .keys = static_cast<int>(problem.keys),
      .new_keys = static_cast<int>(smaller(problem.new_keys, problem.keys + 1)),
      .cluster = plan.cluster,
      .unit_shift = plan.unit_shift,
      .multiprocessors = plan.multiprocessors,
      .busy_multiprocessors = busy_multiprocessors,
      .evicts_first = plan.evicts_first,
      .modified = problem.softcap > 0 || layouts.bias.present() || layouts.alibi_slopes.present() ||
                  layouts.mask.present(),
      .q = row_source(layouts.q, plan.batch_axis, data.q, problem.key_features, 1,
                      plan.q_in_vectors),
      .k = row_source(layouts.k, plan.batch_axis, data.k, problem.key_features,
                      heads / problem.key_heads, plan.k_in_vectors),
      .v = row_source(layouts.v, plan.batch_axis, data.v, problem.value_features,
                      heads / problem.value_heads, plan.v_in_vectors),
      .stored = layouts.k.type,
      .cache = cache,
      .scales = cache_scales(problem, data),
      .band = problem.band,
      .query_offset = problem.query_offset,
      .query_offsets = args.view<const int32_t>(data.query_offsets, layouts.query_offsets),
      .key_ranges = args.view<const int32_t>(data.key_ranges, layouts.key_ranges),
      .mask = args.view<const uint8_t>(data.mask, layouts.mask),
      .modifiers = args.modifiers(),
      .out = args.numbers(data.out, layouts.out),
      .out_in_vectors = plan.out_in_vectors,
      .statistics = args.statistics(),
      .partials = reinterpret_cast<float*>(args.workspace),
      .slots = plan.slots};
  (plan.hopper ? launch_hopper : launch_portable)(parameters, plan, args.stream);
}

}  // namespace

size_t most_shared_bytes() {
  int device = 0;
  int bytes = 0;
  check(cudaGetDevice(&device), "finding the current device");
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "asking for the shared memory");
  return static_cast<size_t>(bytes);
}

void launch(const AttentionProblem& problem, const GpuDecodePlan& plan, const AttentionData& data,
            std::byte* workspace, void* stream, const int* busy_multiprocessors) {
  if (plan.blocks == 0) return;
  CommonGpuPlan slices;
  slices.batch_axis = plan.batch_axis;
  slices.items = plan.items;
  for_each_slice(
      {problem, slices, data, workspace, stream, {}, 0, nullptr},
      [&](const LaunchArguments& args) { launch_slice(args, plan, busy_multiprocessors); });
}

}  // namespace attentile::cuda::decode
