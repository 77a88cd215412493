// Enqueues a planned call for attention's tangents on a GPU.
#include "attention/gpu/batch_slices.hpp"
#include "attention/gpu/passes.hpp"
#include "attention/portable/dispatch.hpp"
#include "attention/tangent/gpu/launches.hpp"
#include "attention/tangent/plan.hpp"
#include "attention/tangent/validate.hpp"
#include "base/cuda/staging/copy.hpp"

namespace attentile {
namespace {

using namespace cuda;
using namespace cuda::tangent_kernels;

// Starts the side's copies into the workspace, and returns its tensors as the kernels see them.
AttentionData stage_inputs(const GpuTangentPlan::Side& side, const AttentionData& data,
                           std::byte* workspace, void* stream) {
  AttentionData staged = data;
  for (const auto& [name, operand, staging] : side.copies) {
    staged.*operand = workspace + staging.offset;
    if (staging.direction == Staging::Direction::in)
      copy_in(staging.copy, data.*operand, staged.*operand, stream);
  }
  return staged;
}

ScoreOperands<Numbers> scores_of_slice(const ValidatedTangent& call, const LaunchArguments& args) {
  const auto of_slice = [&](const Layout& layout, void* data) -> Numbers {
    if (!layout.present()) return {};
    const int64_t offset = layout.batch_offset(args.outer, args.index) * size_of(layout.type);
    return args.numbers(static_cast<std::byte*>(data) + offset, layout);
  };
  const ScoreOperands<Layout>& layouts = call.problem().scores;
  const ScoreOperands<void*>& data = call.data().scores;
  ScoreOperands<Numbers> scores{of_slice(layouts.row_terms, data.row_terms)};
  for (size_t index = 0; index < std::size(scores.results); ++index)
    scores.results[index] = of_slice(layouts.results[index], data.results[index]);
  return scores;
}

void launch_kernels(const GpuTangentPlan& plan, const Launch& launch) {
  launch_scans(launch.primal);
  if (plan.hopper) {
    return hopper::launch_tangent(launch.primal, launch.tangent, *plan.hopper,
                                  launch.primal.scratch<float>(plan.centres_offset));
  }
  if (plan.primal.portable.splits) {
    portable::launch_splits(launch.primal, plan.primal.portable);
    const AttentionLayouts& moving = plan.tangent.staged.layouts;
    if (moving.q.present() || moving.k.present() || moving.v.present())
      portable::launch_splits(launch.tangent, plan.tangent.portable);
  }
  if (plan.of_scores) return launch_score_tangents(launch);
  plan.launch.products == Products::wgmma ? launch_tangent<Products::wgmma>(launch)
                                          : launch_tangent<Products::mma>(launch);
}

}  // namespace

void run(const ValidatedTangent& call, const GpuTangentPlan& plan, std::byte* workspace,
         const Queue& queue) {
  if (!plan.common) return;
  const TangentProblem& problem = call.problem();
  const TangentData& data = call.data();
  const auto arguments = [&](const AttentionProblem& of, const AttentionData& tensors) {
    return LaunchArguments{of, *plan.common, tensors, workspace, queue.stream, {}, 0, nullptr};
  };
  const LaunchArguments primal = arguments(
      plan.primal.staged, stage_inputs(plan.primal, data.primal, workspace, queue.stream));
  const LaunchArguments tangent = arguments(
      plan.tangent.staged, stage_inputs(plan.tangent, data.tangent, workspace, queue.stream));
  LaunchArguments tangent_slice = tangent;
  for_each_slice(primal, [&](const LaunchArguments& slice) {
    move_to_slice(tangent_slice, tangent, slice.index);
    launch_kernels(plan,
                   {plan.launch, slice, plan.primal.portable, tangent_slice, plan.tangent.portable,
                    scores_of_slice(call, slice), problem.first_query});
  });
  for (const auto& [name, operand, staging] : plan.tangent.copies) {
    if (staging.direction == Staging::Direction::out)
      copy_out(staging.copy, data.tangent.*operand, tangent.data.*operand, queue.stream);
  }
  AttentionProblem both = problem.primal;
  AttentionData both_data = data.primal;
  for (const Operand* place : operand::kOfKernels) {
    if (place->gradient_of == nullptr) continue;
    both.layouts.*place->layout = problem.tangent.layouts.*place->gradient_of->layout;
    both_data.*place->data = data.tangent.*place->gradient_of->data;
  }
  launch_exact_route(problem, data, arguments(both, both_data));
}

}  // namespace attentile
