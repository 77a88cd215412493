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

// A warp takes some columns of a row. Where there are many splits, each eight of its lanes take
// every fourth, so that few loads follow each other.
struct Join {
  static constexpr int kFewLanes = 8;
  static constexpr int kBatch = 8;  // splits whose loads are in flight together

  ListResults results;
  Divisor lanes;   // that share a split
  Divisor chunks;  // of a row
  Divisor queries;
  Divisor heads;

  explicit Join(const ListResults& all)
      : results(all),
        lanes(all.inputs.splits.value() > kBatch ? kFewLanes : kWarpThreads),
        chunks(ceil_div(larger(all.out.columns, 1), lanes.value() * kQuad)),
        queries(all.inputs.geometry.queries),
        heads(all.inputs.query_heads) {}
};

template <typename Element>
__global__ void __launch_bounds__(kLoopThreads, 3) sparse_join(const __grid_constant__ Join join) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const ListResults& results = join.results;
  const ResultRows& out = results.out;
  // Only calls with few rows are split.
  const auto [row, chunk] =
      join.chunks.divide((blockIdx.x * kLoopThreads + threadIdx.x) / kWarpThreads);
  if (row >= results.rows) return;
  const int splits = results.inputs.splits.value();
  const auto [own_split, quad] = join.lanes.divide(lane_index());
  const int step = join.lanes.divide(kWarpThreads).quotient;
  const int column = (chunk * join.lanes.value() + quad) * kQuad;
  const float2* const totals = results.totals + int64_t{row} * splits;
  const float* const outputs = results.outputs + int64_t{row} * splits * out.columns + column;

  float reference = -kInfinity;
  float sum = 0;
  float4 output{};
  const auto move_reference = [&](float larger_one) {
    const float weight = weight_of_part(reference, larger_one);
    sum *= weight;
    output = {output.x * weight, output.y * weight, output.z * weight, output.w * weight};
    reference = larger_one;
  };
#pragma unroll 1
  for (int first = own_split; first < splits; first += Join::kBatch * step) {
    float2 parts[Join::kBatch];
    float4 terms[Join::kBatch];
    float largest = reference;
#pragma unroll
    for (int i = 0; i < Join::kBatch; ++i) {
      const int split = first + i * step;
      parts[i] = split < splits ? totals[split] : float2{-kInfinity, 0};
      terms[i] = split < splits && column < out.columns
                     ? *reinterpret_cast<const float4*>(outputs + split * out.columns)
                     : float4{};
    }
#pragma unroll
    for (const float2& part : parts) largest = fmaxf(largest, part.x);
    move_reference(largest);
#pragma unroll
    for (int i = 0; i < Join::kBatch; ++i) {
      const float weight = weight_of_part(parts[i].x, reference);
      sum = fmaf(parts[i].y, weight, sum);
      add_to(output, terms[i], weight);
    }
  }
  if (step > 1) {
    move_reference(warp_maximum(reference));
    const auto total = [](float value) { return warp_total(value, kWarpThreads, Join::kFewLanes); };
    output = {total(output.x), total(output.y), total(output.z), total(output.w)};
    sum = total(sum);
  }

  const auto [matrix, query] = join.queries.divide(row);
  const auto [item, head] = join.heads.divide(matrix);
  const RowResult result = finish_row(results.inputs.modifiers, item, head, reference, sum);
  if (own_split > 0) return;
  if (column == 0) results.statistics.write(item, head, query, result.reference, result.log_sum());
  if (column < out.columns)
    store_quad(out.row<Element>(item, head, query) + column, output, result.factor, out.alarm);
}

template <typename Element>
void launch_join(const ListResults& results, bool early, void* stream) {
  if (results.inputs.splits.value() == 1) return;
  const Join join(results);
  const int64_t threads = results.rows * join.chunks.value() * kWarpThreads;
  launch_kernel<sparse_join<Element>>(
      {.blocks = ceil_div<int64_t>(threads, kLoopThreads), .threads = kLoopThreads, .early = early},
      stream, join);
}

}  // namespace
}  // namespace attentile::cuda::listed
