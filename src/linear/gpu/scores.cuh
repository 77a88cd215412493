// What becomes of a chunk's products x y^T: its scores, and the factors of its rows.
#pragma once

#include "linear/gpu/sweep_block.cuh"

namespace attentile::cuda::linear_kernels {

// Adds the normaliser's feature and applies the weights. What time has not reached is left to hide.
template <typename Block>
ATTENTILE_DEVICE void weigh_scores(const Block& block, Square& scores,
                                   const ChunkWeights& weights) {
  if (block.has_extra()) {
    scores.for_each([&](float& value, int r, int column) {
      value = fmaf(weights.x_extra[thread_row(r)], column_entry(weights.y_extra, column), value);
    });
  }
  if (block.decays()) {
    scores.for_each([&](float& value, int r, int column) { value *= weights.decay(r, column); });
  }
  if (block.has_y_factors()) {
    scores.for_each(
        [&](float& value, int, int column) { value *= column_entry(weights.y_factor, column); });
  }
}

// A row of a sweep that normalises.
struct NormalizedRow {
  float factor;       // what its result is multiplied by
  float denominator;  // what is saved

  // `total` is the sum of the row's weights, before the scale.
  ATTENTILE_DEVICE NormalizedRow(const Sweep& sweep, float scale, float total,
                                 NonFiniteFlag& non_finite)
      : factor(scale), denominator(scale * total) {
    non_finite.check(denominator);
    if (sweep.x_slices == 1) {
      denominator += static_cast<float>(sweep.eps);
      factor = quotient_or_zero(factor, denominator);
    }
  }
};

}  // namespace attentile::cuda::linear_kernels
