// How the backward pass gets a row's weights back from the statistics that the forward pass saved.
#pragma once

#include <cfloat>

#include "attention/gpu/modifiers.cuh"
#include "attention/gpu/online_softmax.cuh"

namespace attentile::cuda {

// A weight is exp2((logit - reference) * log2(e) + shift).
struct Exponent {
  float reference = 0;  // 0, and folded into the shift, unless that would lose precision
  float shift = 0;
};

class SavedRows {
 public:
  explicit SavedRows(const AttentionProblem& problem)
      // float32 has no precision to spare for folding.
      : largest_folded_(problem.type() == ElementType::float32 ? 0 : kLargestFoldedReference),
        lowest_trusted_(lowest_trusted_reference(problem)) {}

  // For a row whose log-sum is not -inf.
  ATTENTILE_DEVICE Exponent exponent(const ScoreModifiers& modifiers, int item, int head, int query,
                                     Range<int> keys, float reference, float log_sum) const {
    const float unfolded = fabsf(reference) <= largest_folded_ ? 0 : reference;
    // The row's products may overflow to -inf, so that its weights would come out as zeros. NaN
    // sends its gradients, and those of its keys, along the exact route. But a reference as low as
    // that is usually a bias that marks padding, and then it equals that bias.
    const Numbers& bias = modifiers.bias;
    const bool may_lose_weights =
        reference < lowest_trusted_ && !keys.empty() &&
        (!bias.present() ||
         read_number(bias, bias.offset(item, head, query, keys.begin)) != reference);
    return {unfolded, may_lose_weights ? NAN : -(reference - unfolded + log_sum) * kLog2E};
  }

 private:
  // A sum that overflows on its way ends below -2^100, unless it leaves nothing but rounding. The
  // exact route cannot redo the statistics of partial rows, so it takes those only when it must.
  static float lowest_trusted_reference(const AttentionProblem& problem) {
    const double product = problem.partial_rows ? FLT_MAX : 0x1p100;
    const double size = product * std::abs(problem.scale);
    return size == 0 || size > FLT_MAX ? -kInfinity : static_cast<float>(-size);
  }

  float largest_folded_;
  float lowest_trusted_;
};

}  // namespace attentile::cuda
