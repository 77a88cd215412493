// Turns the float32 sums that kernels add their parts of dQ to into the gradient itself.
#pragma once

#include "attention/gpu/global_rows.cuh"
#include "attention/gpu/launch_arguments.hpp"
#include "attention/plans/sum_upkeep.hpp"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda {

// Each family lays its Sums out in its own way, and reads a panel of them by read(block, panel).
template <typename Sums>
struct QuerySumConversion {
  Sums sums;
  const QueryBlock* blocks;
  BlockNumbering numbering;
  ResultRows grad_q;
  float scale;
  const SumTally* tallies;  // null unless some blocks may have been rounded already
};

// A thread block for each QueryBlock, and a warpgroup for each panel. The last blocks go first,
// since their sums may still be in L2.
template <typename Element, typename Sums>
__global__ void attention_query_sums(const __grid_constant__ QuerySumConversion<Sums> job) {
  const int block = gridDim.x - 1 - blockIdx.x;
  const int panel = threadIdx.x / kGroupThreads;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (job.tallies != nullptr && job.tallies[block].rounded != 0) return;
  Accumulator<kPanelColumns> tile = job.sums.read(block, panel);
  const uint64_t blind = job.blocks[block].blind >> thread_row(0);
  clear_rows(tile, (blind & 1) != 0, (blind >> 8 & 1) != 0);
  store_rows<Element>(job.grad_q, job.numbering.tokens_of(block), tile, {job.scale, job.scale},
                      panel * kPanelColumns);
}

template <typename Sums>
void convert_query_sums(const LaunchArguments& args, const Sums& sums, bool early,
                        const SumTally* tallies = nullptr) {
  const QuerySumConversion<Sums> job{sums,
                                     args.query_blocks(),
                                     args.block_numbering(),
                                     args.grad_q(),
                                     static_cast<float>(args.problem.scale),
                                     tallies};
  const int threads = ceil_div(job.grad_q.columns, kPanelColumns) * kGroupThreads;
  with_element(args.problem.type(), [&]<typename Element>() {
    launch_kernel<attention_query_sums<Element, Sums>>(
        {.blocks = args.query_block_count(), .threads = threads, .early = early}, args.stream, job);
  });
}

}  // namespace attentile::cuda
