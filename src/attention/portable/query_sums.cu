// Turns the float32 sums of dQ into the gradient itself.
#include "attention/gpu/global_rows.cuh"
#include "attention/portable/launches.hpp"
#include "attention/portable/query_sums.cuh"
#include "base/cuda/runtime/launch.cuh"

namespace attentile::cuda::portable {
namespace {

struct ConversionParameters {
  QuerySums sums;
  const QueryBlock* blocks;
  int blocks_per_head;
  int heads;
  int queries;
  ResultRows grad_q;
  float scale;
};

// A block for each QueryBlock, the last first, and four warps for each panel.
template <typename Element>
__global__ void attention_portable_query_sums(
    const __grid_constant__ ConversionParameters parameters) {
  const int block = gridDim.x - 1 - blockIdx.x;
  const int first_column = threadIdx.x / kGroupThreads * kPanelColumns;
  const float* const sums = parameters.sums.of_slab(
      int64_t{block} * kGroupWarps + thread_row(0) / kSlabRows, first_column);
  Accumulator<kPanelColumns> tile;
#pragma unroll
  for (int i = 0; i < tile.kValues; ++i) tile.values[i] = sums[i * kWarpThreads];
  const uint64_t blind = parameters.blocks[block].blind >> thread_row(0);
  clear_rows(tile, (blind & 1) != 0, (blind >> 8 & 1) != 0);
  store_rows<Element>(
      parameters.grad_q,
      rows_of_block(block, parameters.blocks_per_head, parameters.heads, parameters.queries), tile,
      {parameters.scale, parameters.scale}, first_column);
}

}  // namespace

QuerySums::QuerySums(const LaunchArguments& args, bool wanted)
    : data(wanted ? args.scratch<float>(args.plan.query_sums_offset) : nullptr),
      features(static_cast<int>(args.plan.query_sum_bytes_per_block / QueryBlock::kQueries /
                                sizeof(float))) {}

void launch_query_sum_conversion(const LaunchArguments& args) {
  const AttentionProblem& problem = args.problem;
  const ConversionParameters parameters{
      {args, true},
      args.query_blocks(),
      static_cast<int>(args.plan.blocks_per_head),
      args.query_heads(),
      static_cast<int>(problem.queries),
      args.result_rows(args.data.grad_q, problem.layouts.grad_q, problem.key_features),
      static_cast<float>(problem.scale)};
  const int threads = ceil_div(parameters.grad_q.columns, kPanelColumns) * kGroupThreads;
  with_element(problem.type(), [&]<typename Element>() {
    launch_kernel<attention_portable_query_sums<Element>>(args.query_block_count(), threads,
                                                          args.stream, parameters);
  });
}

}  // namespace attentile::cuda::portable
