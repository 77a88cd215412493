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
  const BoundTileMap bound = bind_tile_map(call, plan.packed_map, workspace);
  launch_tile_map(bound.packed_map, queue.stream);
  launch_gather(bound.packed_map, bound.inputs, queue.stream);
  run_attention(plan.dense, bound.dense, workspace + plan.packed_map.bytes, queue,
                &bound.packed_map);
  launch_delivery(bound.packed_map, bound.results, queue.stream);
  launch_slope_totals(bound.packed_map, bound.slope_gradient, queue.stream);
  check_if_asked(queue);
}

}  // namespace attentile::cuda
