// The score modifiers on a GPU: their arithmetic, and where a row finds their operands.
#pragma once

#include <cstdint>

#include "attention/gpu/launch_arguments.hpp"
#include "base/cuda/ptx/arithmetic.cuh"
#include "base/cuda/tile/numbers.cuh"

namespace attentile::cuda {

struct DeviceMath {
  static ATTENTILE_DEVICE float infinity() { return kInfinity; }
  static ATTENTILE_DEVICE float abs(float x) { return fabsf(x); }
  static ATTENTILE_DEVICE double abs(double x) { return fabs(x); }
  static ATTENTILE_DEVICE float add(float a, float b) { return __fadd_rn(a, b); }
  static ATTENTILE_DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }
  static ATTENTILE_DEVICE float exp(float x) { return expf(x); }
  static ATTENTILE_DEVICE float tanh(float x) { return tanhf(x); }
  static ATTENTILE_DEVICE float zero_unless(bool kept, float x) { return kept ? x : 0; }
  static ATTENTILE_DEVICE float quick_tanh(float x) { return fast_tanh(x); }
};

using Capped = modifier::Capped<float>;
using Bias = modifier::Bias<float, DeviceMath>;
using Alibi = modifier::Alibi<float, DeviceMath>;
using Sink = modifier::Sink<float, DeviceMath>;

ATTENTILE_DEVICE float alibi_slope(const ScoreModifiers& modifiers, int item, int head) {
  return read_number(modifiers.alibi_slopes, modifiers.alibi_slopes.offset(item, head, 0));
}

ATTENTILE_DEVICE DropoutRow<uint32_t> dropout_row(const ScoreModifiers& modifiers, int item,
                                                  int head, int query) {
  return attentile::dropout_row(*modifiers.dropout_seed,
                                modifiers.first_item + item * modifiers.item_step, head, query);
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

// Beside a bias such as finfo.min, the key whose product overflowed may have the largest logit even
// though others are finite. So infinite scores become NaN, which also leads to the exact route.
template <typename Scores>
ATTENTILE_DEVICE void expose_overflow(Scores& scores, const ScoreModifiers& modifiers) {
  if (!modifiers.bias.present() && !modifiers.alibi_slopes.present()) return;
  scores.for_each([](float& score, auto...) { score = fmaf(score, 0, score); });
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
  Sink::Row row{reference, sum, 1};
  if (const float sink = sink_of(modifiers, item, head); sink != -kInfinity)
    row = Sink{sink}.join(reference, sum);
  if (row.sum == 0) return {0, 0, 0};
  return {row.reference, row.sum, __fdividef(row.correction * modifiers.dropout.gain, row.sum)};
}

}  // namespace attentile::cuda
