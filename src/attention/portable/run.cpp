#include "attention/portable/run.hpp"

#include "attention/portable/launches.hpp"
#include "attention/portable/tile_launches.hpp"

namespace attentile::cuda::sm80 {

namespace {

template <Products kProducts>
void launch_if_planned(const Slice& slice, const Sm80AttentionPlan& plan) {
  const auto planned = [](const std::optional<Sm80Launch>& launch) {
    return launch && launch->products == kProducts;
  };
  if (planned(plan.forward)) lockstep::launch_forward<kProducts>(slice, plan);
  if (planned(plan.query_gradient)) lockstep::launch_query_gradient<kProducts>(slice, plan);
  if (planned(plan.key_gradients)) lockstep::launch_key_gradients<kProducts>(slice, plan);
}

}  // namespace

void run(const Slice& slice, const Sm80AttentionPlan& plan) {
  const bool forward = slice.problem.pass == Pass::forward;
  if (plan.splits) lockstep::launch_splits(slice, plan);
  if (plan.weights && !forward) launch_weights(slice, plan);
  launch_if_planned<Products::mma>(slice, plan);
  launch_if_planned<Products::wgmma>(slice, plan);
  if (plan.weights && forward) launch_weights(slice, plan);
  if (plan.sums_queries) lockstep::launch_query_sum_conversion(slice);
  if (plan.bias_gradient) launch_bias_gradient(slice, plan);
  if (plan.slope_gradient) launch_slope_gradient(slice, plan);
}

}  // namespace attentile::cuda::sm80
