// The two kernels of decoding: one attends to a share of the keys in each block, and one joins the
// tasks that blocks shared, unless those were a cluster. See docs/internals/decode.md.
#pragma once

#include "attention/decode/exact.cuh"
#include "attention/decode/join.cuh"
#include "attention/decode/segment_pass.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::decode {
namespace {  // each family compiles its own

// For a whole warp, after all its passes, so that this takes none of their registers.
__device__ __attribute__((noinline)) void redo_shares(const Parameters& call) {
  for (Schedule schedule(call, call.tiles); !schedule.done();) {
    const Segment segment = schedule.next();
    if (!segment.completes()) continue;
#pragma unroll 1
    for (Pieces each = call.cluster > 1 ? Pieces::in_cluster(call, call.tiles)
                                        : Pieces::in_block(call.tiles);
         __any_sync(kWholeWarp, each.within(segment.task)); each.advance()) {
      const auto [row, column] = each.piece();
      redo_pieces(call, segment.task, each.within(segment.task), row, column);
    }
  }
}

// The general builds hold the widest results, and before Hopper have no registers left for what a
// pass needs only at its ends. So each warp keeps its segment at the end of shared memory.
template <typename Tier>
ATTENTILE_DEVICE const Segment& parked(const Segment& segment, const DecodeTiles& tiles) {
  static_assert(DecodeTiles::kWarps * sizeof(Segment) <= DecodeTiles::kParkedBytes);
  if constexpr (Tier::kFixed) return segment;
  auto* const places =
      reinterpret_cast<Segment*>(shared_memory() + tiles.shared_bytes - DecodeTiles::kParkedBytes);
  __syncwarp();
  if (lane_index() == 0) places[own_warp()] = segment;
  __syncwarp();
  return places[own_warp()];
}

// float32 has no register to spare, so another compiler may spill a few.
template <typename Tier, typename = SpillPolicy<Tier::kFloat32>>
__global__ void __launch_bounds__(kThreads, Tier::kResidentBlocks)
    attend_shares(const __grid_constant__ Parameters call) {
  const DecodeTiles tiles = Tier::tiles_of(call);
  const bool overlaps = call.busy_multiprocessors != nullptr;
  if (!overlaps) wait_for_earlier_kernels();
  bool finite = true;
  for (Schedule schedule(call, tiles); !schedule.done();) {
    const Segment segment = schedule.next();
    if (warp_uniform(segment.parts.size()) > 0)
      finite &= SegmentPass<Tier>(call, tiles, parked<Tier>(segment, tiles)).run();
  }
  if (!__all_sync(kWholeWarp, finite)) [[unlikely]]
    redo_shares(call);
  // What follows in the stream relies on this kernel's ending after the one that it ran beside.
  if (overlaps && blockIdx.x == gridDim.x - 1) wait_for_earlier_kernels();
}

template <typename Tier>
void launch_tier(const Parameters& parameters, const GpuDecodePlan& plan, void* stream) {
  launch_kernel<attend_shares<Tier>>({.blocks = plan.blocks,
                                      .threads = kThreads,
                                      .shared_bytes = static_cast<size_t>(plan.tiles.shared_bytes),
                                      .shared_limit = most_shared_bytes(),
                                      .cluster = larger(plan.cluster, 1),
                                      .early = plan.hopper},
                                     stream, parameters);
  if (plan.cluster > 0) return;
  launch_kernel<join_shares<typename Tier::Result>>(
      {.blocks = plan.blocks, .threads = plan.join_threads, .early = plan.hopper}, stream,
      parameters);
}

// Calls run<Element, Stored>() with the types of the call's Tier.
template <typename Run>
void with_types(const Parameters& parameters, Run run) {
  with_any_element(parameters.out.type, [&]<typename Element>() {
    if (parameters.stored != ElementType::float8)
      return run.template operator()<Element, Element>();
    run.template operator()<std::conditional_t<sizeof(Element) == 2, Float16, float>, Float8>();
  });
}

}  // namespace
}  // namespace attentile::cuda::decode
