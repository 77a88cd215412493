#include "attention/hopper/run.hpp"

#include "attention/hopper/launches.hpp"
#include "attention/plans/hopper_tiles.hpp"

namespace attentile::cuda::sm90 {

void run(const Slice& slice, const Sm90AttentionPlan& plan) {
  if (plan.forward) launch_forward(slice, *plan.forward);
  if (plan.query_gradient) launch_query_gradient(slice, *plan.query_gradient);
  for (const std::optional<Sm90Launch>& launch : plan.key_major) {
    if (!launch) continue;
    const bool wide =
        sm90_tiles::kKeyMajorTiles.at(static_cast<size_t>(launch->tiles)).splits_roles();
    (wide ? launch_key_major_wide : launch_key_major)(slice, *launch);
  }
  if (plan.bias_gradient) launch_bias_gradient(slice, *plan.bias_gradient);
  if (slice.plan.query_sum_bytes_per_block > 0 && slice.problem.layouts.grad_q.present())
    launch_query_sum_conversion(slice);
}

}  // namespace attentile::cuda::sm90
