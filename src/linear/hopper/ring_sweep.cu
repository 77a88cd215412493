// The kernel of the sweep for bfloat16, which ring_shared.cuh describes.
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "linear/gpu/exact_sweep.cuh"
#include "linear/gpu/launches.hpp"
#include "linear/hopper/ring_keys.cuh"
#include "linear/hopper/ring_scores.cuh"
#include "linear/hopper/ring_state.cuh"
#include "linear/hopper/ring_transfers.cuh"

namespace attentile::cuda::linear_kernels {
namespace {

template <typename Block>
ATTENTILE_DEVICE void write_results(const Block& block, RingShared<Block::kPanels>& shared) {
  const ViewOffsets offsets(block.head_id, block.sweep.gate.view, block.sweep.result);
  RingResultWriter<Block>(block, offsets[0], offsets[1]).run(shared);
}

// With two panels, the state group is a few registers short.
template <typename Block, typename = MaySpill>
__global__ void __launch_bounds__(kRingThreads, 1)
    ring_sweep_kernel(const __grid_constant__ Sweep sweep) {
  auto& shared = dynamic_shared_memory<RingShared<Block::kPanels>>();
  if (threadIdx.x == 0) shared.init(Block::kGeneral, KeyGroup<Block>::kGroups);
  __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  // Every group starts with 96 registers, and the scoring group keeps those.
  const int group = warp_index() / kGroupWarps;
  if (group == 0) {
    shrink_registers<Block::kKeySized ? 64 : 72>();
    TransferGroup<Block>(Block(sweep), shared).run();
    fast_route_done<kRingThreads>();
  } else if (group <= KeyGroup<Block>::kGroups) {
    shrink_registers<Block::kKeySized ? 48 : 56>();
    if (const Block block(sweep); block.prepares()) KeyGroup<Block>(block, shared, group - 1).run();
    fast_route_done<kRingThreads>();
  } else if (Block::kKeySized && group == 2) {
    shrink_registers<72>();
    if (sweep.emits) write_results(Block(sweep), shared);
    fast_route_done<kRingThreads>();
  } else if (group == 3) {
    RingScoringGroup<Block>(Block(sweep), shared).run();
    fast_route_done<kRingThreads>();
  } else {
    grow_registers<200>();
    RingStateGroup<Block>(Block(sweep), shared).run();
    redo_if_flagged<BFloat16, Block, kRingThreads>(sweep, shared);
  }
}

}  // namespace

void launch_ring_sweep(const Sweep& sweep, void* stream) {
  with_flag(sweep.x_columns > kSide, [&]<bool kWide>() {
    with_index<kRingForms>(static_cast<int>(form_of(sweep)), [&]<int kForm>() {
      using Block = RingBlock<kWide ? 2 : 1, static_cast<RingForm>(kForm)>;
      launch_kernel<ring_sweep_kernel<Block>, sizeof(RingShared<Block::kPanels>)>(
          {.blocks = sweep.tasks(), .threads = kRingThreads, .early = true}, stream, sweep);
    });
  });
}

}  // namespace attentile::cuda::linear_kernels
