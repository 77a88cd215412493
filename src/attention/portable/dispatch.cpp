#include "attention/portable/dispatch.hpp"

namespace attentile::cuda::portable {

namespace {

template <Products kProducts>
void launch_if_planned(const LaunchArguments& args, const PortableAttentionPlan& plan) {
  const auto planned = [](const std::optional<PortableLaunch>& launch) {
    return launch && launch->products == kProducts;
  };
  if (planned(plan.forward)) launch_forward<kProducts>(args, plan);
  if (planned(plan.query_gradient)) launch_query_gradient<kProducts>(args, plan);
  if (planned(plan.key_gradients)) launch_key_gradients<kProducts>(args, plan);
}

}  // namespace

void run(const LaunchArguments& args, const PortableAttentionPlan& plan) {
  const bool forward = args.problem.pass == Pass::forward;
  if (plan.splits) launch_splits(args, plan);
  if (plan.weights && !forward) launch_weights(args, plan);
  launch_if_planned<Products::mma>(args, plan);
  launch_if_planned<Products::wgmma>(args, plan);
  if (plan.weights && forward) launch_weights(args, plan);
  if (plan.sums_queries) launch_query_sum_conversion(args);
  if (plan.bias_gradient) launch_bias_gradient(args, plan);
  if (plan.slope_gradient) launch_slope_gradient(args, plan);
}

}  // namespace attentile::cuda::portable
