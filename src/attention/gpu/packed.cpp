#include "attention/gpu/packed.hpp"

#include "attention/gpu/dense.hpp"
#include "attention/gpu/packed_rows.hpp"
#include "attention/packed/bind.hpp"
#include "base/cuda/runtime/host_copy.hpp"

namespace attentile::cuda {

void run_varlen(const ValidatedVarlen& call, const GpuVarlenPlan& plan, std::byte* workspace,
                const Queue& queue) {
  const DeviceScope scope(queue.device);
  if (checks_asked_for(queue)) call.check_offsets(HostCopy(queue));
  const BoundFrame bound = bind_frame(call, plan.frame, workspace);
  launch_frame_layout(bound.frame, queue.stream);
  launch_gather(bound.frame, bound.inputs, queue.stream);
  run_attention(plan.dense, bound.dense, workspace + plan.frame.bytes, queue, &bound.frame);
  launch_delivery(bound.frame, bound.results, queue.stream);
  launch_slope_totals(bound.frame, bound.slope_gradient, queue.stream);
  check_if_asked(queue);
}

}  // namespace attentile::cuda
