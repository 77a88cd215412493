// The queries' gradient: dQ = scale * dS K, where dS = P * (dO V^T - delta). A block owns its rows,
// so the result is the same on every run.
#include "attention/sparse/portable/list_pass.cuh"

namespace attentile::cuda::listed::portable {
namespace {

struct QueryGradientParameters {
  ListInputs inputs;
  GatherBlock block;
  ResultRows grad_q;
  Strided<const float> grad_lse;
};

template <typename Element>
class QueryGradient {
 public:
  using Parameters = QueryGradientParameters;

  ATTENTILE_DEVICE explicit QueryGradient(const Parameters& parameters) : parameters_(parameters) {}

  ATTENTILE_DEVICE void run() {
    if (pass_.rows() <= 0) return;
    pass_.keep(queries_, inputs_.q);
    pass_.keep(grad_out_, inputs_.grad_out);
    pass_.set_ranges([&](int r) {
      const Row row = pass_.own_row(r);
      const QueryBlock& block = inputs_.block_of(pass_.item(), row);
      const int entry = row.query % QueryBlock::kQueries;
      reference_[r] = block.reference[entry];
      shift_[r] = block.shift[entry];
      delta_[r] = block.delta[entry];
      return Range<int>{block.key_begin[entry], block.key_end[entry]};
    });
#pragma unroll 1
    for (bool refines = kIsFloat32<Element>;; refines = false) {
      grad_q_.clear();
      pass_.sweep([&](int step, int stage) { add_step(step, stage, refines); });
      if (!refines) break;
      refine_deltas();
      if (!parameters_.grad_q.present()) return;
    }
    const float scale = inputs_.modifiers.scale;
    pass_.store(parameters_.grad_q, grad_q_, {scale, scale});
  }

 private:
  // While it `refines`, the first value of each row of dQ adds up the logits' gradients.
  ATTENTILE_DEVICE void add_step(int step, int stage, bool refines) {
    Scores products[] = {queries_.times(pass_.warp().keys_in(stage)),
                         grad_out_.times(pass_.warp().values_in(stage))};
    pass_.warp().add_slices(products);
    Scores& scores = products[0];
    Scores& gradients = products[1];
    gradients.for_each([&](float& gradient, int r, int) { gradient -= delta_[r]; });
    make_logits<kCapsOf<Element>>(scores, inputs_.modifiers, [&](int r, int column, float slope) {
      gradients.at(r, column) *= refines ? 1 : slope;
    });
    pass_.hide(scores, step);
    scores.for_each([&](float& logit, int r, int column) {
      differentiate(logit, gradients.at(r, column), reference_[r], shift_[r]);
    });
    if (refines) {
      gradients.for_each([&](float gradient, int r, int) { grad_q_.at(r, 0) += gradient; });
    } else {
      add_rows<Element>(grad_q_, gradients, pass_.warp().keys_in(stage));
    }
  }

  // The gradients of a row's logits and its sink should add up to that of its LSE. But delta comes
  // from the saved output, whose rounding differs from that of dO V^T. What they leave is too much
  // for float32 where a row has few keys or the values a large mean, so it is added to delta, which
  // the kernel of dK reads too.
  ATTENTILE_DEVICE void refine_deltas() {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      float residual = row_total(grad_q_.at(r, 0));
      if (!pass_.sees_keys(r)) continue;
      const Row row = pass_.own_row(r);
      const float sink = sink_of(inputs_.modifiers, pass_.item(), row.head);
      residual +=
          Sink::gradient(fast_exp2(fmaf(sink - reference_[r], kLog2E, shift_[r])), delta_[r]);
      if (parameters_.grad_lse.present())
        residual -= parameters_.grad_lse.at(pass_.item(), row.head, row.query);
      delta_[r] += residual;
      if (lane_index() % 4 == 0 && pass_.warp().has_first_slice())
        inputs_.block_of(pass_.item(), row).delta[row.query % QueryBlock::kQueries] = delta_[r];
    }
  }

  const Parameters& parameters_;
  const ListInputs& inputs_ = parameters_.inputs;
  ListPass<Element> pass_{inputs_, parameters_.block};
  KeptSlice<Element> queries_;
  KeptSlice<Element> grad_out_;
  SliceSums<Element> grad_q_;
  float reference_[kThreadRows] = {};
  float shift_[kThreadRows] = {};
  float delta_[kThreadRows] = {};
};

}  // namespace
}  // namespace attentile::cuda::listed::portable

namespace attentile::cuda::listed {

void launch_portable_query_gradient(const Arguments& args, const ListLaunch& launch) {
  using namespace portable;
  const LaunchArguments& dense = args.dense;
  const QueryGradientParameters parameters{
      {args, launch.tiling},
      launch.block,
      dense.grad_q(),
      dense.view<const float>(dense.data.grad_lse, dense.problem.layouts.grad_lse)};
  launch_blocks<QueryGradient, SparseKernel::query_gradient>(
      args, launch.block, parameters.inputs.block_count, parameters);
}

}  // namespace attentile::cuda::listed
