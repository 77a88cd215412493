// The arithmetic of ScoreModifiers, each beside its derivative. The order is: scale, softcap, bias,
// ALiBi, masks, softmax with the sink, dropout.
#pragma once

#include <cstdint>

#include "attention/gpu/launch_arguments.hpp"
#include "base/cuda/tile/numbers.cuh"

namespace attentile::cuda {

struct Capped {
  float logit;
  float derivative;
};

ATTENTILE_DEVICE Capped soft_cap(const ScoreModifiers& modifiers, float logit) {
  const float ratio = logit * modifiers.inverse_softcap;
  const float tangent = tanhf(ratio);
  // Below this tanh changes nothing, and a huge cap could make its argument underflow.
  constexpr float kLinear = 1e-4F;
  return {fabsf(ratio) < kLinear ? logit : tangent * modifiers.softcap, fmaf(-tangent, tangent, 1)};
}

// The same in five instructions, with tanh(x) = 1 - 2 / (1 + e^2x). Its error is about 2e-7 times
// the cap however small the logit, which suits 16-bit results under a moderate cap.
ATTENTILE_DEVICE Capped quick_soft_cap(const ScoreModifiers& modifiers, float logit) {
  const float share =
      fast_reciprocal(1 + fast_exp2(logit * (2 * kLog2E * modifiers.inverse_softcap)));
  return {fmaf(share, -2 * modifiers.softcap, modifiers.softcap), 4 * fmaf(-share, share, share)};
}

// The derivative is 1 in both. The sum is never fused with the product before it, so that every
// kernel rounds a logit the same way.
ATTENTILE_DEVICE float add_bias(float logit, float bias) { return __fadd_rn(logit, bias); }

// `distance` is the query's position minus the key's. The derivative is 1.
ATTENTILE_DEVICE float add_alibi(float logit, float slope, float distance) {
  return fmaf(-slope, fabsf(distance), logit);
}

// The query matters only among packed sequences, where each has its own slopes and offset. No tile
// spans two of those, so any of its queries will do.
ATTENTILE_DEVICE float alibi_slope(const ScoreModifiers& modifiers, int item, int head, int query) {
  return read_number(modifiers.alibi_slopes, modifiers.alibi_slopes.offset(item, head, query));
}

ATTENTILE_DEVICE int64_t alibi_offset(const Geometry& geometry, int item, int query) {
  const auto& offsets = geometry.query_offsets;
  return geometry.query_offset + (offsets.present() ? offsets.at(item, 0, query) : 0);
}

ATTENTILE_DEVICE DropoutRow<uint32_t> dropout_row(const ScoreModifiers& modifiers, int item,
                                                  int head, int query) {
  return attentile::dropout_row(*modifiers.dropout_seed,
                                modifiers.first_item + item * modifiers.item_step, head, query);
}

// A kept weight is multiplied by dropout_gain, and so is its gradient.
ATTENTILE_DEVICE bool keeps(const ScoreModifiers& modifiers, const DropoutRow<uint32_t>& row,
                            int key) {
  return row.bits(static_cast<uint32_t>(key)) >= modifiers.dropout_threshold;
}

// -inf without sinks.
ATTENTILE_DEVICE float sink_of(const ScoreModifiers& modifiers, int item, int head) {
  const Numbers& sinks = modifiers.sinks;
  return sinks.present() ? read_number(sinks, sinks.offset(item, head, 0)) : -kInfinity;
}

// A row with one key and no sink has a weight of exactly 1, so its logit's gradient is only the
// LSE's. The two terms that cancel would leave more rounding than float32 allows, and are left out.
ATTENTILE_DEVICE bool has_fixed_weight(const ScoreModifiers& modifiers, Range<int> keys) {
  return keys.size() == 1 && modifiers.weights_sum_to_one;
}

// Products that overflow to -inf look like hidden keys, although their logits may be finite. So a
// row that has keys and no weight gets a sum of NaN, which sends it along the exact route.
ATTENTILE_DEVICE float checked_sum(float sum, Range<int> keys) {
  return sum == 0 && !keys.empty() ? NAN : sum;
}

// A finished row, with its sink counted.
struct RowResult {
  float reference;
  float sum;
  float factor;  // for the sum of weights times values, dropout's gain included

  ATTENTILE_DEVICE float log_sum() const { return logf(sum); }
};

// `sum` is the row's total of exp(logit - reference), and 0 if the row saw no key.
ATTENTILE_DEVICE RowResult finish_row(const ScoreModifiers& modifiers, int item, int head,
                                      float reference, float sum) {
  float share = sum == 0 ? 0 : 1;
  if (const float sink = sink_of(modifiers, item, head); sink != -kInfinity) {
    const float largest = fmaxf(reference, sink);
    share *= expf(reference - largest);
    sum = sum * share + expf(sink - largest);
    reference = largest;
  }
  if (sum == 0) return {0, 0, 0};
  return {reference, sum, __fdividef(share * modifiers.dropout_gain, sum)};
}

}  // namespace attentile::cuda
