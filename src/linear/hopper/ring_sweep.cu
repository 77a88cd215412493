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
ATTENTILE_DEVICE void run_second_group(const Block& block, RingShared<Block::kPanels>& shared) {
  const Sweep& sweep = block.sweep;
  if constexpr (Block::kKeySized) {
    if (!sweep.emits) return;
    const ViewOffsets offsets(block.head_id, sweep.gate.view, sweep.result);
    RingResultWriter<Block>(block, offsets[0], offsets[1]).run(shared);
  } else {
    if (RingKeys<Block>::has_work(block)) RingKeys<Block>(block, shared).run();
  }
}

template <typename Block>
__global__ void __launch_bounds__(kRingThreads, 1)
    ring_sweep_kernel(const __grid_constant__ Sweep sweep) {
  auto& shared = dynamic_shared_memory<RingShared<Block::kPanels>>();
  if (threadIdx.x == 0) shared.init(Block::kGeneral);
  __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  constexpr int kSecondRegisters = Block::kPanels == 2 ? 96 : 88;
  const int group = warp_index() / kGroupWarps;
  if (group == 0) {
    shrink_registers<176 - kSecondRegisters>();
    TransferGroup<Block>(Block(sweep), shared).run();
    fast_route_done<kRingThreads>();
  } else if (group == 1) {
    shrink_registers<kSecondRegisters>();
    run_second_group(Block(sweep), shared);
    fast_route_done<kRingThreads>();
  } else if (group == 2) {
    shrink_registers<104>();
    RingScoringGroup<Block>(Block(sweep), shared).run();
    fast_route_done<kRingThreads>();
  } else {
    grow_registers<232>();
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
