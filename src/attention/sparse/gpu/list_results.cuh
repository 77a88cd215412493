// Where the forward pass leaves the rows that a block kept, and the kernel that joins the parts of
// lists that were split among blocks.
#pragma once

#include "attention/sparse/gpu/float_rows.cuh"
#include "attention/sparse/gpu/list_work.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/grid_loops.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::listed {

struct ListResults {
  ListInputs inputs;
  ResultRows out;
  RowStatistics statistics;
  // For each row and then each of its splits: the reference and the sum of the weights, and the
  // weighted sum of the values.
  float2* totals;
  float* outputs;
  int64_t rows;

  ListResults(const Arguments& args, const ListTiling& tiling)
      : inputs(args, tiling),
        out(args.dense.out()),
        statistics(args.dense.statistics()),
        totals(args.dense.scratch<float2>(tiling.totals_offset)),
        outputs(args.dense.scratch<float>(tiling.outputs_offset)),
        rows(args.dense.plan.items * args.dense.problem.query_heads * args.dense.problem.queries) {}

  // For the kept row that is this thread's r-th of `output`. If the list is whole, it writes the
  // statistics and returns the output's factor. Otherwise it stores this part's results.
  template <int kColumns>
  ATTENTILE_DEVICE float finish(const ListWork& work, int kept_row, float reference, float sum,
                                const Accumulator<kColumns>& output, int r,
                                int first_column) const {
    const Row row = work.row_at(kept_row);
    const bool writes_totals = first_column + thread_first_column() == 0;
    if (inputs.splits.value() == 1) {
      const RowResult result = finish_row(inputs.modifiers, work.item(), row.head, reference, sum);
      if (writes_totals)
        statistics.write(work.item(), row.head, row.query, result.reference, result.log_sum());
      return result.factor;
    }
    const int64_t head = int64_t{work.item()} * inputs.query_heads + row.head;
    const int64_t part =
        (head * inputs.geometry.queries + row.query) * inputs.splits.value() + work.split();
    if (writes_totals) totals[part] = {reference, sum};
    store_unrounded(outputs + part * out.columns, out.columns, output, r, first_column);
    return 0;
  }
};

namespace {  // each family compiles its own

// A warp takes 32 columns of a row, and each eight of its lanes every fourth split.
constexpr int kJoinLanes = 8;
constexpr int kJoinColumns = kJoinLanes * kQuad;

template <typename Element>
__global__ void __launch_bounds__(kLoopThreads)
    sparse_join(const __grid_constant__ ListResults results) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const ListInputs& inputs = results.inputs;
  const ResultRows& out = results.out;
  const int splits = inputs.splits.value();
  const int chunks = ceil_div(out.columns, kJoinColumns);
  for_each_warp_task(results.rows * chunks, [&](int64_t task) {
    // Only calls with few rows are split.
    const int row = static_cast<int>(task) / chunks;
    const int column =
        static_cast<int>(task) % chunks * kJoinColumns + lane_index() % kJoinLanes * kQuad;
    const float2* const totals = results.totals + int64_t{row} * splits;
    const float* const outputs = results.outputs + int64_t{row} * splits * out.columns +
                                 smaller(column, out.columns - kQuad);
    float reference = -kInfinity;
    for (int split = lane_index(); split < splits; split += kWarpThreads)
      reference = fmaxf(reference, totals[split].x);
    reference = warp_maximum(reference);

    float sum = 0;
    float4 output{};
#pragma unroll 8
    for (int split = lane_index() / kJoinLanes; split < splits;
         split += kWarpThreads / kJoinLanes) {
      const float2 part = totals[split];
      const float weight = part.x == reference ? 1 : fast_exp2((part.x - reference) * kLog2E);
      sum = fmaf(part.y, weight, sum);
      add_to(output, *reinterpret_cast<const float4*>(outputs + split * out.columns), weight);
    }
    const auto total = [](float value) { return warp_total(value, kWarpThreads, kJoinLanes); };
    output = {total(output.x), total(output.y), total(output.z), total(output.w)};

    const int query = row % inputs.geometry.queries;
    const int head = row / inputs.geometry.queries % inputs.query_heads;
    const int item = row / inputs.geometry.queries / inputs.query_heads;
    const RowResult result = finish_row(inputs.modifiers, item, head, reference, total(sum));
    if (lane_index() >= kJoinLanes || column >= out.columns) return;
    if (column == 0)
      results.statistics.write(item, head, query, result.reference, result.log_sum());
    store_quad(out.row<Element>(item, head, query) + column, output, result.factor, out.alarm);
  });
}

template <typename Element>
void launch_join(const ListResults& results, bool early, void* stream) {
  if (results.inputs.splits.value() == 1) return;
  const int64_t warps = results.rows * ceil_div(results.out.columns, kJoinColumns);
  launch_kernel<sparse_join<Element>>(
      {.blocks = ceil_div<int64_t>(warps, kLoopThreads / kWarpThreads),
       .threads = kLoopThreads,
       .early = early},
      stream, results);
}

}  // namespace
}  // namespace attentile::cuda::listed
