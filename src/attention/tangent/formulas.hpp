// The formulas that the CPU's and the GPU's tangent kernels share. A Number is a scalar, or on the
// CPU a vector. See docs/internals/derivatives.md.
#pragma once

#include "base/host_device.hpp"

namespace attentile::tangent {

// A row's sum subtracts mean * out at its end. If that is more than this many times what is left,
// the row is summed again, with its logits' tangents centred on their mean.
inline constexpr float kMostCancellation = 2;

// The tangent of a softcap's derivative, from the capped logit and its tangent.
template <typename Number, typename Real>
ATTENTILE_HOST_DEVICE Number cap_slope_tangent(Number logit, Number tangent, Real inverse_cap) {
  return (logit * inverse_cap) * (tangent * inverse_cap) * Real{-2};
}

template <typename Number>
struct RowTerms {
  Number delta;
  Number delta_tangent;
  Number lse_tangent;
};

// All that is known of one score. Without a softcap the last two are 1 and 0.
template <typename Number>
struct ScoreTerms {
  Number weight;
  Number dropout_gain;  // 0 if the weight is dropped
  Number logit_tangent;
  Number gradient;          // grad_out . v
  Number gradient_tangent;  // grad_out . v'
  Number cap_slope;
  Number cap_slope_tangent;
};

// The results of attentile_attention_score_tangents for one visible score, in their order.
template <typename Number>
struct ScoreDerivatives {
  static constexpr int kCount = 4;
  Number values[kCount];

  static ATTENTILE_HOST_DEVICE ScoreDerivatives of(const ScoreTerms<Number>& score,
                                                   const RowTerms<Number>& row) {
    const Number centred = score.logit_tangent - row.lse_tangent;
    const Number gradient = score.weight * (score.dropout_gain * score.gradient - row.delta);
    const Number moved =
        gradient * centred +
        score.weight * (score.dropout_gain * score.gradient_tangent - row.delta_tangent);
    return {{score.weight * score.dropout_gain * centred, gradient * score.cap_slope,
             moved * score.cap_slope + gradient * score.cap_slope_tangent, moved}};
  }
};

}  // namespace attentile::tangent
