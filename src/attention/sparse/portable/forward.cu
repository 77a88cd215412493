// The forward pass, and the kernel that joins the parts of lists that were split among blocks.
#include "attention/gpu/online_softmax.cuh"
#include "attention/sparse/gpu/float_rows.cuh"
#include "attention/sparse/portable/list_pass.cuh"
#include "base/cuda/runtime/grid_loops.cuh"

namespace attentile::cuda::listed::portable {
namespace {

struct ForwardParameters {
  ListInputs inputs;
  ResultRows out;
  RowStatistics statistics;
  // For each row and then each of its splits: the reference and the sum of the weights, and the
  // weighted sum of the values.
  float2* totals;
  float* outputs;
  int64_t rows;
};

template <typename Element>
class Forward {
 public:
  using Parameters = ForwardParameters;

  ATTENTILE_DEVICE explicit Forward(const Parameters& parameters) : parameters_(parameters) {}

  ATTENTILE_DEVICE void run() {
    if (pass_.rows() <= 0) return;
    pass_.keep(queries_, inputs_.q);
    pass_.set_ranges([&](int r) {
      const Row row = pass_.own_row(r);
      return inputs_.geometry.keys_of(pass_.item(), row.head, row.query);
    });
    output_.clear();
    pass_.sweep([&](int step, int stage) { add_step(step, stage); });

    const float(&partial_sums)[kThreadRows] = softmax_.totals().partial_sum;
    const float sums[kThreadRows] = {row_total(partial_sums[0]), row_total(partial_sums[1])};
    clear_rows(output_, sums[0] == 0, sums[1] == 0);
    inputs_.splits.value() == 1 ? store_results(sums) : store_part(sums);
  }

 private:
  ATTENTILE_DEVICE void add_step(int step, int stage) {
    Scores scores[] = {queries_.times(pass_.warp().keys_in(stage))};
    pass_.warp().add_slices(scores);
    make_logits<Element>(scores[0], inputs_.modifiers, [](int, int, float) {});
    pass_.hide(scores[0], step);
    float correction[kThreadRows];
    if (softmax_.update(scores[0], 1, correction)) [[unlikely]]
      output_.for_each([&](float& value, int r, int) { value *= correction[r]; });
    add_rows<Element>(output_, scores[0], pass_.warp().values_in(stage));
  }

  ATTENTILE_DEVICE bool writes_statistics(int r) const {
    return pass_.has_row(r) && lane_index() % 4 == 0 && pass_.warp().has_first_slice();
  }

  ATTENTILE_DEVICE void store_results(const float (&sums)[kThreadRows]) const {
    float factors[kThreadRows] = {};
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      if (!pass_.has_row(r)) continue;
      const Row row = pass_.own_row(r);
      const RowResult result = finish_row(inputs_.modifiers, pass_.item(), row.head,
                                          softmax_.totals().reference[r], sums[r]);
      factors[r] = result.factor;
      if (writes_statistics(r)) {
        parameters_.statistics.write(pass_.item(), row.head, row.query, result.reference,
                                     result.log_sum());
      }
    }
    pass_.store(parameters_.out, output_, factors);
  }

  ATTENTILE_DEVICE void store_part(const float (&sums)[kThreadRows]) const {
    const int columns = parameters_.out.columns;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      if (!pass_.has_row(r)) continue;
      const Row row = pass_.own_row(r);
      const int64_t head = int64_t{pass_.item()} * inputs_.query_heads + row.head;
      const int64_t part =
          (head * inputs_.geometry.queries + row.query) * inputs_.splits.value() + pass_.split();
      if (writes_statistics(r))
        parameters_.totals[part] = {softmax_.totals().reference[r], sums[r]};
      pass_.warp().store_unrounded(parameters_.outputs + part * columns, columns, output_, r);
    }
  }

  const Parameters& parameters_;
  const ListInputs& inputs_ = parameters_.inputs;
  ListPass<Element> pass_{inputs_};
  KeptSlice<Element> queries_;
  SliceSums<Element> output_;
  OnlineSoftmax softmax_;
};

// A warp takes 32 columns of a row, and each eight of its lanes every fourth split.
constexpr int kJoinLanes = 8;
constexpr int kJoinColumns = kJoinLanes * kQuad;

template <typename Element>
__global__ void __launch_bounds__(kLoopThreads)
    sparse_join(const __grid_constant__ ForwardParameters parameters) {
  const ListInputs& inputs = parameters.inputs;
  const ResultRows& out = parameters.out;
  const int splits = inputs.splits.value();
  const int chunks = ceil_div(out.columns, kJoinColumns);
  for_each_warp_task(parameters.rows * chunks, [&](int64_t task) {
    // Only calls with few rows are split.
    const int row = static_cast<int>(task) / chunks;
    const int column =
        static_cast<int>(task) % chunks * kJoinColumns + lane_index() % kJoinLanes * kQuad;
    const float2* const totals = parameters.totals + int64_t{row} * splits;
    const float* const outputs = parameters.outputs + int64_t{row} * splits * out.columns +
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
      parameters.statistics.write(item, head, query, result.reference, result.log_sum());
    store_quad(out.row<Element>(item, head, query) + column, output, result.factor, out.alarm);
  });
}

}  // namespace
}  // namespace attentile::cuda::listed::portable

namespace attentile::cuda::listed {

void launch_portable_forward(const Arguments& args, const ListLaunch& launch) {
  using namespace portable;
  const LaunchArguments& dense = args.dense;
  const ForwardParameters parameters{
      {args, launch},
      dense.out(),
      dense.statistics(),
      dense.scratch<float2>(launch.totals_offset),
      dense.scratch<float>(launch.outputs_offset),
      dense.plan.items * dense.problem.query_heads * dense.problem.queries};
  launch_blocks<Forward, SparseKernel::forward>(args, launch.block, count_blocks(args, launch),
                                                parameters);
  if (launch.splits == 1) return;
  with_any_element(dense.problem.type(), [&]<typename Element>() {
    launch_for<sparse_join<Element>, kLoopThreads / kWarpThreads>(
        parameters.rows * ceil_div(parameters.out.columns, kJoinColumns), dense.stream, parameters);
  });
}

}  // namespace attentile::cuda::listed
