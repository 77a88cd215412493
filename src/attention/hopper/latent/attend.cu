// Latent attention's first kernel. See docs/internals/latent.md.
#include "attention/hopper/latent/key_source.cuh"
#include "attention/hopper/latent/loader.cuh"
#include "attention/hopper/latent/scorer.cuh"
#include "attention/hopper/latent/summer.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::hopper::latent {
namespace {

constexpr int kThreads = 4 * kGroupThreads;
constexpr int kLoaderRegisters = 56;
constexpr int kScorerRegisters = 136;
constexpr int kSummerRegisters = 160;

// NaN where the products may lie beyond either end of float32, as is_extreme_scale() says.
ATTENTILE_DEVICE float scale_of(const Parameters& call, int group) {
  const float scale = call.modifiers.scale * call.scales.k.at(group);
  const bool fits = fabsf(scale) <= 1e20F && (fabsf(scale) >= 1e-20F || call.modifiers.scale == 0);
  return fits ? scale : NAN;
}

ATTENTILE_DEVICE void describe_work(const Parameters& call, const Segment& segment, bool brief,
                                    Work& work) {
  const Task& task = segment.task;
  const Range<int> tiles = tiles_of(segment.keys);
  work.segment = segment;
  work.steps = larger(tiles.size(), 1);
  work.first_key = tiles.begin * kKeys;
  work.common = segment.keys.intersect(task.keys_of(call, 0))
                    .intersect(task.keys_of(call, larger(task.rows - 1, 0)));
  work.scale = scale_of(call, task.group);
  work.value_scale = call.scales.v.at(task.group);
  // That spares the cache's other contents, but a long stream runs slower for it.
  work.evicts_first = brief && task.sequence.queries * call.group_heads.value() <= kRows;
  work.spoiled = task.sequence.spoiled || isnan(work.value_scale);
}

// For one warp, which runs ahead of the others.
ATTENTILE_DEVICE void pick_work(const Parameters& call, Block& block) {
  Report& report = report_of(call, blockIdx.x);
  if (lane_index() == 0) report.alarm = 0;
  uint32_t round = 0;
  int splits = 0;
#pragma unroll 1
  for (Schedule schedule(call, blockIdx.x); !schedule.done(); ++round) {
    Work& work = block.works[block.work_ring.acquire(round)];
    const Segment segment = schedule.next();
    if (lane_index() == 0) describe_work(call, segment, schedule.is_brief(), work);
    block.work_ring.publish(round);
    if (segment.whole() || call.batch_invariant) continue;
    if (lane_index() == 0) report.segments[splits] = work.segment;
    ++splits;
  }
  Work& end = block.works[block.work_ring.acquire(round)];
  if (lane_index() == 0) {
    end.steps = 0;
    report.splits = splits;
  }
  block.work_ring.publish(round);
}

template <typename Element>
__global__ void __launch_bounds__(kThreads, 1)
    attention_latent(const __grid_constant__ Parameters call) {
  Block& block = dynamic_shared_memory<Block>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    block.init(call);
    fence_shared_writes();
    if (call.plan.box_rows > 0) prefetch_tensor_map(call.key_map);
  }
  __syncwarp();
  call.plan.cluster > 1 ? share_in_cluster() : __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (warp < kGroupWarps) {
    shrink_registers<kLoaderRegisters>();
    warp < kCopyingWarps ? Loader<Element, KeySource>(call, block, warp).run()
                         : pick_work(call, block);
  } else if (warp < 2 * kGroupWarps) {
    grow_registers<kScorerRegisters>();
    Scorer<Element>(call, block).run();
  } else {
    grow_registers<kSummerRegisters>();
    Summer<Element>(call, block, warp / kGroupWarps - 2).run();
  }
  // A block must outlive the arrivals that the other sends it.
  __syncwarp();
  if (call.plan.cluster > 1) wait_for_cluster();
}

}  // namespace

void launch_attend(const Parameters& parameters, void* stream) {
  with_element(parameters.out.type, [&]<typename Element>() {
    launch_kernel<attention_latent<Element>, sizeof(Block)>({.blocks = parameters.plan.blocks(),
                                                             .threads = kThreads,
                                                             .cluster = parameters.plan.cluster,
                                                             .early = true},
                                                            stream, parameters);
  });
}

}  // namespace attentile::cuda::hopper::latent
