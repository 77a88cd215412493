// The gradients of a row's logits should add up to nothing. But delta comes from the saved output,
// whose rounding differs from that of dO V^T, so they leave a residual, and dQ is off by that times
// the weighted mean of the keys. Where values and keys both have a large mean, this is more than
// float32 allows. The kernel of dQ then adds the residual to delta and sweeps the keys again.
#pragma once

#include "attention/portable/score_tile.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::portable {

// Of one warp's 16 rows.
class DeltaResiduals {
 public:
  ATTENTILE_DEVICE void add(int r, float weight, float logit_gradient, float key_magnitude) {
    residuals_[r] += logit_gradient;
    key_sizes_[r] = fmaf(weight, key_magnitude, key_sizes_[r]);
  }

  // Corrects the deltas that need it, and says whether this thread did. `grad_q` is not yet scaled,
  // and the warp's first row is entry `first_entry` of `block` and query `rows.first`.
  template <int kColumns>
  ATTENTILE_DEVICE bool correct(QueryBlock& block, int first_entry, const RowSpan& rows,
                                const Inputs& inputs, const Strided<const float>& grad_lse,
                                Accumulator<kColumns>& grad_q, int columns) {
    float squares[kThreadRows] = {};
    grad_q.for_each([&](float& value, int r, int) { squares[r] = fmaf(value, value, squares[r]); });
    float excess[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int entry = first_entry + slab_row(0, r);
      const bool sees_keys = block.key_begin[entry] < block.key_end[entry];
      residuals_[r] = row_total(residuals_[r]);
      if (sees_keys) residuals_[r] -= true_total(block, entry, rows, r, inputs, grad_lse);
      const float error = residuals_[r] * row_total(key_sizes_[r]) / kTolerance;
      excess[r] = error * error * static_cast<float>(columns) - row_total(squares[r]);
      if (!sees_keys || !isfinite(excess[r])) excess[r] = 0;
    }
    // The accuracy rule is about many rows together, and single ones may be small by chance.
    const bool matters = warp_total(excess[0] + excess[1]) > 0;
    bool corrected = false;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      if (!matters || excess[r] <= 0 || lane_index() % 4 != 0) continue;
      block.delta[first_entry + slab_row(0, r)] += residuals_[r];
      corrected = true;
    }
    return corrected;
  }

 private:
  // Of an estimate that takes a key's largest feature for the mean, and so is several times too
  // high on ordinary inputs.
  static constexpr float kTolerance = 4e-6F;

  // With a sink, or a gradient of the LSE, the total is not zero.
  static ATTENTILE_DEVICE float true_total(const QueryBlock& block, int entry, const RowSpan& rows,
                                           int r, const Inputs& inputs,
                                           const Strided<const float>& grad_lse) {
    const float sink = sink_of(inputs.modifiers, rows.item, rows.head);
    const float weight = fast_exp2(fmaf(sink - block.reference[entry], kLog2E, block.shift[entry]));
    const int query = rows.first + slab_row(0, r);
    return (grad_lse.present() ? grad_lse.at(rows.item, rows.head, query) : 0) -
           Sink::gradient(weight, block.delta[entry]);
  }

  float residuals_[kThreadRows] = {};
  float key_sizes_[kThreadRows] = {};
};

}  // namespace attentile::cuda::portable
