#include "attention/gpu/dense.hpp"

#include "attention/gpu/exact/call.hpp"
#include "attention/gpu/passes.hpp"
#include "attention/hopper/run.hpp"
#include "attention/portable/run.hpp"
#include "base/cuda/staging/copy.hpp"

namespace attentile::cuda {
namespace {

void run_slice(const LaunchArguments& args, const GpuAttentionPlan& plan) {
  launch_scans(args);
  if (args.problem.pass == Pass::backward) launch_backward_preparation(args);
  if (plan.hopper) hopper::run(args, *plan.hopper);
  if (plan.portable) portable::run(args, *plan.portable);
  if (args.plan.sink_sums_offset) launch_sink_gradient(args);
}

void run_slices(const GpuAttentionPlan& plan, const CommonGpuPlan& common,
                const AttentionData& data, std::byte* workspace, void* stream,
                const varlen::PackedTileMap* packed_map, const PageTable& pages) {
  BatchShape outer = plan.staged.batch;
  outer.sizes[common.batch_axis] = 1;
  for (int64_t index = 0; index < outer.count(); ++index) {
    LaunchArguments args{plan.staged, common, data,       workspace, stream,
                         outer,       index,  packed_map, pages};
    for_each_operand(
        [&](const char*, void*& pointer, const Layout& layout) {
          if (pointer == nullptr) return;
          pointer = static_cast<std::byte*>(pointer) +
                    layout.batch_offset(outer, index) * size_of(layout.type);
        },
        args.data, plan.staged.layouts);
    run_slice(args, plan);
  }
}

// `whole` has the caller's own problem and tensors.
void launch_exact_route(const LaunchArguments& whole) {
  const CommonGpuPlan& plan = whole.plan;
  const Geometry geometry =
      plan.items == whole.problem.batch.count() ? whole.geometry() : Geometry{};
  const exact::Call call{whole.problem,
                         whole.data,
                         whole.modifiers(),
                         whole.pages,
                         geometry.mask.bounding_ranges,
                         geometry.bias.bounding_ranges,
                         whole.problem.packed_sequences > 0 ? whole.packed_map->outcome : nullptr,
                         whole.alarm(),
                         whole.scratch<QueryRecord>(plan.records_offset),
                         whole.scratch<Range<int>>(plan.group_keys_offset),
                         whole.scratch<double>(plan.slope_shares_offset)};
  (plan.hopper ? exact::launch_hopper : exact::launch_portable)(call, plan.exact_blocks,
                                                                whole.stream);
}

}  // namespace

void run_attention(const GpuAttentionPlan& plan, const AttentionData& data, std::byte* workspace,
                   const Queue& queue, const varlen::PackedTileMap* packed_map,
                   const PageTable& pages) {
  const DeviceScope scope(queue.device);
  AttentionData staged = data;
  if (plan.row_stats_offset) staged.row_stats = workspace + *plan.row_stats_offset;
  for (const auto& [name, operand, staging] : plan.copies) {
    staged.*operand = workspace + staging.offset;
    if (staging.direction == Staging::Direction::in) {
      copy_in(staging.copy, data.*operand, staged.*operand, queue.stream);
    }
  }
  if (plan.common)
    run_slices(plan, *plan.common, staged, workspace, queue.stream, packed_map, pages);
  for (const auto& [name, operand, staging] : plan.copies) {
    if (staging.direction == Staging::Direction::out) {
      copy_out(staging.copy, data.*operand, staged.*operand, queue.stream);
    }
  }
  if (plan.common) {
    launch_exact_route(
        {plan.given, *plan.common, data, workspace, queue.stream, {}, 0, packed_map, pages});
  }
  check_if_asked(queue);
}

}  // namespace attentile::cuda
