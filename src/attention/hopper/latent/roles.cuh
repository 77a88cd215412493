// Gives each warp of a latent block its job.
#pragma once

#include "attention/hopper/latent/loader.cuh"
#include "attention/hopper/latent/scorer.cuh"
#include "attention/hopper/latent/summer.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"

namespace attentile::cuda::hopper::latent {

inline constexpr int kThreads = 4 * kGroupThreads;
inline constexpr int kLoaderRegisters = 56;
inline constexpr int kScorerRegisters = 136;
inline constexpr int kSummerRegisters = 160;

// For one warp, which runs ahead of the others.
template <typename Schedule, typename Call, typename Describe>
ATTENTILE_DEVICE void pick_work(const Call& call, Block& block, Describe describe) {
  Report& report = report_of(call, blockIdx.x);
  if (lane_index() == 0) report.alarm = 0;
  uint32_t round = 0;
  int splits = 0;
#pragma unroll 1
  for (Schedule schedule(call, blockIdx.x); !schedule.done(); ++round) {
    Work& work = block.works[block.work_ring.acquire(round)];
    const Segment segment = schedule.next();
    if (lane_index() == 0) describe(schedule, segment, work);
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

// One thread calls describe(schedule, segment, work) to fill in each piece of work.
template <typename Element, typename Source, typename Schedule, typename Call, typename Describe>
ATTENTILE_DEVICE void run_block(const Call& call, Describe describe) {
  Block& block = dynamic_shared_memory<Block>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    block.init(call);
    fence_shared_writes();
    if constexpr (!Call::kListed) {
      if (call.plan.box_rows > 0) prefetch_tensor_map(call.key_map);
    }
  }
  __syncwarp();
  call.plan.cluster > 1 ? share_in_cluster() : __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (warp < kGroupWarps) {
    shrink_registers<kLoaderRegisters>();
    warp < kCopyingWarps ? Loader<Element, Source, Call>(call, block, warp).run()
                         : pick_work<Schedule>(call, block, describe);
  } else if (warp < 2 * kGroupWarps) {
    grow_registers<kScorerRegisters>();
    Scorer<Element, Call>(call, block).run();
  } else {
    grow_registers<kSummerRegisters>();
    Summer<Element, Call>(call, block, warp / kGroupWarps - 2).run();
  }
  // A block must outlive the arrivals that the other sends it.
  __syncwarp();
  if (call.plan.cluster > 1) wait_for_cluster();
}

}  // namespace attentile::cuda::hopper::latent
