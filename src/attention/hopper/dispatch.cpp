#include "attention/hopper/dispatch.hpp"

#include "attention/plans/hopper_tiles.hpp"
#include "base/cuda/runtime/check.hpp"

namespace attentile::cuda::hopper {
namespace {

void run_in_panels(const LaunchArguments& args, const HopperAttentionPlan& plan) {
  if (plan.forward) launch_panel_forward(args, *plan.forward);
  if (plan.query_gradient) launch_panel_query_gradient(args, *plan.query_gradient);
  if (plan.key_major[0]) launch_panel_key_gradient(args, *plan.key_major[0]);
  if (plan.key_major[1]) launch_panel_value_gradient(args, *plan.key_major[1]);
}

}  // namespace

void run(const LaunchArguments& args, const HopperAttentionPlan& plan) {
  if (plan.in_panels) return run_in_panels(args, plan);
  if (plan.forward) launch_forward(args, *plan.forward);
  if (plan.query_gradient) launch_query_gradient(args, *plan.query_gradient);
  for (const std::optional<HopperLaunch>& launch : plan.key_major) {
    if (!launch) continue;
    const bool wide =
        hopper_tiles::kKeyMajorTiles.at(static_cast<size_t>(launch->tiles)).splits_roles();
    (wide ? launch_key_major_wide : launch_key_major)(args, *launch);
  }
  if (plan.bias_gradient) launch_bias_gradient(args, *plan.bias_gradient);
  if (args.plan.query_sum_bytes_per_block > 0 && args.problem.layouts.grad_q.present())
    launch_query_sum_conversion(args, *plan.key_major[0]);
}

int* start_counter(const LaunchArguments& args, const HopperLaunch& launch) {
  if (!launch.counter_offset) return nullptr;
  int* const counter = args.scratch<int>(*launch.counter_offset);
  if (args.problem.pass == Pass::backward) return counter;
  check(cudaMemsetAsync(counter, 0, sizeof(int), static_cast<cudaStream_t>(args.stream)),
        "zeroing a counter");
  return counter;
}

}  // namespace attentile::cuda::hopper
