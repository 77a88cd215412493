// Rounds the summed dQ to the caller's type.
#include "attention/gpu/global_rows.cuh"
#include "attention/hopper/launches.hpp"
#include "attention/hopper/query_sums.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch_hopper.cuh"

namespace attentile::cuda::hopper {
namespace {

struct ConversionParameters {
  const QueryBlock* blocks;
  QuerySums sums;
  ResultRows grad_q;
  int blocks_per_head;
  int heads;
  int queries;
  float scale;
  const varlen::Sequence* owners;
};

// A warpgroup for each panel. The last blocks go first, since their sums may still be in L2.
template <typename Element, bool kPacked>
__global__ void attention_query_sum_conversion(
    const __grid_constant__ ConversionParameters parameters) {
  const int block = gridDim.x - 1 - blockIdx.x;
  const int panel = threadIdx.x / kGroupThreads;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  QuerySums::Tile tile = parameters.sums.read(block, panel);
  const uint64_t blind = parameters.blocks[block].blind;
  clear_rows(tile, (blind >> thread_row(0) & 1) != 0, (blind >> thread_row(1) & 1) != 0);
  const RowSpan rows = kPacked ? rows_of_block(block, parameters.blocks_per_head, parameters.owners)
                               : rows_of_block(block, parameters.blocks_per_head, parameters.heads,
                                               parameters.queries);
  store_rows<Element>(parameters.grad_q, rows, tile, {parameters.scale, parameters.scale},
                      panel * kPanelColumns);
}

}  // namespace

void launch_query_sum_conversion(const LaunchArguments& args) {
  const AttentionProblem& problem = args.problem;
  const ConversionParameters parameters{
      args.query_blocks(),
      QuerySums(args),
      args.result_rows(args.data.grad_q, problem.layouts.grad_q, problem.key_features),
      static_cast<int>(args.plan.blocks_per_head),
      args.query_heads(),
      static_cast<int>(problem.queries),
      static_cast<float>(problem.scale),
      args.query_owners()};
  const auto panels = ceil_div(static_cast<int>(problem.key_features), kPanelColumns);
  with_element(problem.type(), [&]<typename Element>() {
    with_flag(parameters.owners != nullptr, [&]<bool kPacked>() {
      launch_kernel<attention_query_sum_conversion<Element, kPacked>>(
          {.blocks = args.query_block_count(), .threads = panels * kGroupThreads, .early = true},
          args.stream, parameters);
    });
  });
}

}  // namespace attentile::cuda::hopper
