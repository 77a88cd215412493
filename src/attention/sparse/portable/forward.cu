// The forward pass.
#include "attention/gpu/online_softmax.cuh"
#include "attention/sparse/gpu/list_results.cuh"
#include "attention/sparse/portable/list_pass.cuh"

namespace attentile::cuda::listed::portable {
namespace {

struct ForwardParameters {
  ListResults results;
  GatherBlock block;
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
    float sums[kThreadRows] = {row_total(partial_sums[0]), row_total(partial_sums[1])};
    clear_rows(output_, sums[0] == 0, sums[1] == 0);
    if constexpr (kIsFloat32<Element>) undo_folding(sums);
    store_results(sums);
  }

 private:
  // The softmax rounds its reference times log2(e), which leaves one factor in all of a row's
  // weights. The output loses it, but the saved sum would pass it on to float32 gradients.
  ATTENTILE_DEVICE void undo_folding(float (&sums)[kThreadRows]) {
    float factors[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float reference = softmax_.totals().reference[r];
      const float rounding = fmaf(-reference, kLog2E, __fmul_rn(reference, kLog2E));
      factors[r] = fabsf(reference) <= kLargestFoldedReference ? fmaf(rounding, kLn2, 1) : 1;
      sums[r] *= factors[r];
    }
    output_.for_each([&](float& value, int r, int) { value *= factors[r]; });
  }

  ATTENTILE_DEVICE void add_step(int step, int stage) {
    Scores scores[] = {queries_.times(pass_.warp().keys_in(stage))};
    pass_.warp().add_slices(scores);
    make_logits<kCapsOf<Element>>(scores[0], inputs_.modifiers, [](int, int, float) {});
    pass_.hide(scores[0], step);
    float correction[kThreadRows];
    if (softmax_.update(scores[0], 1, correction)) [[unlikely]]
      output_.for_each([&](float& value, int r, int) { value *= correction[r]; });
    add_rows<Element>(output_, scores[0], pass_.warp().values_in(stage));
  }

  ATTENTILE_DEVICE void store_results(const float (&sums)[kThreadRows]) const {
    const ListResults& results = parameters_.results;
    float factors[kThreadRows] = {};
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      if (!pass_.has_row(r)) continue;
      factors[r] = results.finish(pass_, pass_.warp().row(r), softmax_.totals().reference[r],
                                  sums[r], output_, r, pass_.warp().first_column());
    }
    if (inputs_.splits.value() == 1) pass_.store(results.out, output_, factors);
  }

  const Parameters& parameters_;
  const ListInputs& inputs_ = parameters_.results.inputs;
  ListPass<Element> pass_{inputs_, parameters_.block};
  KeptSlice<Element> queries_;
  SliceSums<Element> output_;
  OnlineSoftmax softmax_;
};

}  // namespace
}  // namespace attentile::cuda::listed::portable

namespace attentile::cuda::listed {

void launch_portable_forward(const Arguments& args, const ListLaunch& launch) {
  using namespace portable;
  const ForwardParameters parameters{{args, launch.tiling}, launch.block};
  launch_blocks<Forward, SparseKernel::forward>(args, launch.block,
                                                parameters.results.inputs.block_count, parameters);
  with_any_element(args.problem.dense.type(), [&]<typename Element>() {
    launch_join<Element>(parameters.results, /*early=*/false, args.dense.stream);
  });
}

}  // namespace attentile::cuda::listed
