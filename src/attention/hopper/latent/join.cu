// Latent attention's second kernel. It joins the parts of the tasks that blocks shared, and sends
// what came out not finite along the exact route.
#include "attention/hopper/latent/exact.cuh"
#include "attention/hopper/latent/join.cuh"
#include "attention/hopper/latent/schedule.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::hopper::latent {
namespace {

// What would take too many registers.
struct JoinMemory {
  Report report;
  Segment segments[kWarps];
};

// Under batch_invariant the parts lie by sequence, and all blocks share out the sequences.
template <typename Visit>
ATTENTILE_DEVICE void for_each_strip(const Parameters& call, const Report& report, Visit visit) {
  for_each_strip(report, visit);
  if (!call.batch_invariant || !call.plan.may_split) return;
  const int groups = call.items * call.groups;
  const int shares = larger<int>(gridDim.x / groups, 1);
  Segment& segment = dynamic_shared_memory<JoinMemory>().segments[warp_index()];
#pragma unroll 1
  for (int index = blockIdx.x; index < groups * shares; index += gridDim.x) {
    const int item = index / shares / call.groups;
    __syncwarp();
    if (lane_index() == 0)
      segment =
          invariant_segment(call, Sequence::at(call, item), item, index / shares % call.groups);
    __syncwarp();
    if (!segment.whole()) for_each_strip(segment, index % shares, shares, visit);
  }
}

// For a whole warp, after all its joins, so that this takes none of their registers. To find the
// whole tasks, the block's helpers go through its schedule again.
template <typename = MaySpill>
__device__ __attribute__((noinline)) void redo(const Parameters& call, const Report& report) {
  __syncwarp();
  for_each_strip(call, report, [&](const Strip& strip) {
    redo_columns(call, strip.segment.task, strip.row(), strip.columns());
  });
  if (report.alarm == 0) return;
  for (Schedule schedule(call, blockIdx.x / kHelpers); !schedule.done();) {
    const Segment segment = schedule.next();
    if (!segment.whole()) continue;
    for (int row = blockIdx.x % kHelpers * kWarps + warp_index(); row < segment.task.rows;
         row += kHelpers * kWarps) {
      redo_columns(call, segment.task, row, {0, kColumns});
    }
  }
}

template <typename Element, typename = MaySpill>
__global__ void __launch_bounds__(kWarps* kWarpThreads, kHelpers)
    attention_latent_join(const __grid_constant__ Parameters call) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  Report& report = dynamic_shared_memory<JoinMemory>().report;
  fetch_report(call, report);
  bool finite = report.alarm == 0;
  for_each_strip(call, report, [&](const Strip& strip) {
    finite &= Join<Element, Parameters>(call, strip).run();
  });
  if (!__all_sync(kWholeWarp, finite)) [[unlikely]]
    redo(call, report);
}

}  // namespace

void launch_join(const Parameters& parameters, void* stream) {
  with_element(parameters.out.type, [&]<typename Element>() {
    launch_kernel<attention_latent_join<Element>, sizeof(JoinMemory)>(
        {.blocks = parameters.plan.blocks() * kHelpers,
         .threads = kWarps * kWarpThreads,
         .early = true},
        stream, parameters);
  });
}

}  // namespace attentile::cuda::hopper::latent
