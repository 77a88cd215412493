// Enqueues a planned call of attention to listed keys. Only under ATTENTILE_CHECK does it allocate
// or wait.

#include "attention/gpu/batch_slices.hpp"
#include "attention/gpu/passes.hpp"
#include "attention/sparse/gpu/passes.hpp"
#include "attention/sparse/hopper/blocks/launches.hpp"
#include "attention/sparse/hopper/gathered/launches.hpp"
#include "attention/sparse/hopper/latent/launch.hpp"
#include "attention/sparse/plan.hpp"
#include "attention/sparse/portable/launches.hpp"
#include "attention/sparse/validate.hpp"
#include "attention/sparse/values.hpp"
#include "base/cuda/runtime/check.hpp"
#include "base/cuda/runtime/host_copy.hpp"
#include "base/cuda/staging/copy.hpp"

namespace attentile {
namespace {

using namespace cuda;
using namespace cuda::listed;

Lists lists_of(const LaunchArguments& args, const SparseAttentionProblem& problem,
               const void* indices) {
  const ListShape& lists = problem.lists;
  const Layout& layout = lists.indices;
  return {static_cast<const std::byte*>(indices) +
              layout.batch_offset(args.outer, args.index) * size_of(layout.type),
          args.strides(layout),
          layout.column,
          layout.type == ElementType::int64,
          static_cast<int>(lists.entries),
          static_cast<int>(problem.query_blocks()),
          static_cast<int>(problem.key_blocks()),
          Divisor(static_cast<int>(lists.block_queries)),
          Divisor(static_cast<int>(lists.block_keys)),
          Divisor(static_cast<int>(problem.dense.query_heads / lists.heads))};
}

InverseLists inverse_of(const LaunchArguments& args, const InverseListsPlan& plan) {
  if (plan.matrices == 0) return {};
  return {{args.scratch<const Range<int64_t>>(plan.runs_offset) +
               plan.runs.batch_offset(args.outer, args.index),
           args.strides(plan.runs)},
          args.scratch<int32_t>(plan.query_blocks_offset),
          plan.entries_offset ? args.scratch<int32_t>(*plan.entries_offset) : nullptr};
}

KeySums sums_of(const LaunchArguments& args, const SparseCommonPlan& plan) {
  const AttentionProblem& problem = args.problem;
  const auto rows = [&](const Layout& gradient, int64_t offset, int64_t heads, int64_t features) {
    if (!plan.sums_keys || !gradient.present()) return GlobalRows{};
    const int64_t head = problem.keys * features;
    return GlobalRows{
        args.scratch<float>(offset), {heads * head, head, features}, static_cast<int>(features)};
  };
  return {
      rows(problem.layouts.grad_k, plan.key_sums_offset, problem.key_heads, problem.key_features),
      rows(problem.layouts.grad_v, plan.value_sums_offset, problem.value_heads,
           problem.value_features)};
}

void launch_slice(const Arguments& args, const SparseKernels& kernels) {
  const SparseCommonPlan& plan = args.plan;
  launch_scans(args.dense);
  if (plan.sum_bytes > 0) {
    check(cudaMemsetAsync(args.dense.workspace + plan.key_sums_offset, 0,
                          static_cast<size_t>(plan.sum_bytes),
                          static_cast<cudaStream_t>(args.dense.stream)),
          "zeroing the sums of dK and dV");
  }
  if (args.problem.dense.pass == Pass::backward)
    launch_backward_preparation(args.dense, plan.upkeep);
  std::visit([&](const auto& family) { launch(args, family); }, kernels);
  if (plan.sum_bytes > 0) launch_sum_rounding(args);
  if (plan.dense.sink_sums_offset) launch_sink_gradient(args.dense);
}

}  // namespace

void run(const ValidatedSparseAttention& call, const GpuSparsePlan& plan, std::byte* workspace,
         const Queue& queue) {
  const SparseAttentionData& data = call.data();
  if (!call.indices().empty() && checks_asked_for(queue))
    check_indices(call.problem(), HostCopy(queue)(call.indices()));

  AttentionData staged = data.dense;
  for (const StagedOperand& each : plan.copies) staged.*each.data = workspace + each.staging.offset;
  if (plan.staged.dense.values_in_keys) staged.v = staged.k;
  const auto copy_all = [&](Staging::Direction direction, auto copy) {
    for (const auto& [name, operand, staging] : plan.copies) {
      if (staging.direction == direction)
        copy(staging.copy, data.dense.*operand, staged.*operand, queue.stream);
    }
  };
  if (!plan.common) return copy_all(Staging::Direction::out, copy_out);

  const SparseCommonPlan& common = *plan.common;
  const auto dense_of = [&](const AttentionProblem& problem, const AttentionData& tensors) {
    return LaunchArguments{problem, common.dense, tensors, workspace, queue.stream, {}, 0, nullptr};
  };
  const auto with_lists = [&](const LaunchArguments& dense) {
    return Arguments{dense,
                     plan.staged,
                     common,
                     lists_of(dense, plan.staged, data.indices),
                     inverse_of(dense, common.inverse),
                     sums_of(dense, common)};
  };
  const LaunchArguments own = dense_of(call.problem().dense, data.dense);
  const Arguments whole = with_lists(own);
  const bool inverts = common.inverse.matrices > 0;

  copy_all(Staging::Direction::in, copy_in);
  if (inverts && common.reads_inverse_lists) launch_inversion(whole, /*only_if_alarmed=*/false);
  for_each_slice(dense_of(plan.staged.dense, staged), [&](const LaunchArguments& dense) {
    launch_slice(with_lists(dense), plan.kernels);
  });
  copy_all(Staging::Direction::out, copy_out);
  if (inverts && !common.reads_inverse_lists) launch_inversion(whole, /*only_if_alarmed=*/true);
  launch_exact_route(whole);
}

}  // namespace attentile
