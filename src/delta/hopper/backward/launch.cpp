#include "delta/hopper/backward/launch.hpp"

#include "delta/hopper/backward/round.hpp"

namespace attentile::cuda::delta_kernels {

void launch_hopper_backward(const Call& call, const HopperDeltaBackwardPlan& plan,
                            std::byte* workspace, void* stream) {
  backward::Round round{.call = call,
                        .layout = plan.record,
                        .by_group = Divisor(call.group),
                        .block_slices = plan.block_slices,
                        .all_numbers = workspace + plan.numbers,
                        .records = {workspace + plan.records[0], workspace + plan.records[1]},
                        .head_sums = workspace + plan.head_sums};
  for (; round.first_key_head < call.key_heads; round.first_key_head += round.key_heads) {
    round.key_heads = smaller(plan.round_key_heads, call.key_heads - round.first_key_head);
    round.by_key_heads = Divisor(round.key_heads);
    backward::launch_preparation(round, stream);
    backward::launch_sweeps(round, stream);
    backward::launch_gradients(round, plan.gradient_blocks, stream);
  }
}

}  // namespace attentile::cuda::delta_kernels
