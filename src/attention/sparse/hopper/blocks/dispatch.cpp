#include "attention/hopper/dispatch.hpp"

#include "attention/sparse/hopper/blocks/launches.hpp"

namespace attentile::cuda::listed {

void launch(const Arguments& args, const BlocksPlan& plan) {
  // Both come first, so that nothing lies between the two backward kernels, which overlap.
  if (plan.query_major) blocks::prepare_query_major(args, plan);
  if (plan.key_major) blocks::prepare_key_major(args, plan);
  if (plan.pass == Pass::forward) return blocks::launch_forward(args, plan);
  if (plan.query_major) blocks::launch_query_gradient(args, plan);
  if (!plan.key_major) return;
  blocks::launch_key_major(args, plan);
  if (args.dense.plan.query_sum_bytes_per_block > 0)
    hopper::launch_query_sum_conversion(args.dense, plan.key_major->dense);
}

}  // namespace attentile::cuda::listed
