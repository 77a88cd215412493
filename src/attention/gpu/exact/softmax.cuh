// The exact route through one row of attention: a warp takes 32 keys at a time, and touches only
// those that the query sees. Fast kernels multiply whole tiles, so a hidden NaN or a sum that
// overflows can spoil their results; what comes out not finite is computed again here.
//
// A Query has:
//   modifiers(), keys(), q(), key(j), value(j): the last two are absent if their page is missing
//   masked(j), bias(j), slope(), position(), sink(): with false, 0, 0 and -inf for absent options
//   dropout_gain(j): 0 if the weight is dropped
//   key_scale(), value_scale(): only if its keys and values may be float8
#pragma once

#include "attention/gpu/exact/feature_row.cuh"
#include "attention/gpu/modifiers.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::exact {

template <typename Query>
concept Scaled = requires(const Query& query) {
  query.key_scale() * query.value_scale();
};

// For a key within the query's range.
template <typename Query>
ATTENTILE_DEVICE bool shows(const Query& query, int key) {
  return !query.masked(key) && query.bias(key) != -kInfinity;
}

// A quick look, by one lane, which settles nearly every row of a call whose inputs are all NaN.
template <typename Query>
ATTENTILE_DEVICE bool is_plainly_nan(const Query& query) {
  const Range<int> keys = query.keys();
  if (keys.empty()) return false;
  const int key = shows(query, keys.begin) ? keys.begin : keys.end - 1;
  return shows(query, key) && (query.q().starts_with_nan() || query.key(key).starts_with_nan());
}

// Logits are rounded to float32 at each step, as in the fast kernels.
template <typename Query>
ATTENTILE_DEVICE Capped logit_of(const Query& query, int key) {
  const FeatureRow row = query.key(key);
  if (!row.present() && row.size > 0) return {NAN, NAN};
  const ScoreModifiers& modifiers = query.modifiers();
  double product = dot(query.q(), row);
  if constexpr (Scaled<Query>) product *= query.key_scale();
  Capped result{static_cast<float>(product * modifiers.exact_scale), 1};
  if (modifiers.softcap.present()) result = modifiers.softcap.apply(result.logit);
  result.logit = Alibi{query.slope()}.apply(Bias{query.bias(key)}.apply(result.logit),
                                            static_cast<float>(query.position() - key));
  return result;
}

// Calls visit(key, visible) with a key for each lane, until that returns true.
template <typename Query, typename Visit>
ATTENTILE_DEVICE void for_visible_keys(const Query& query, Visit visit) {
  const Range<int> keys = query.keys();
#pragma unroll 1
  for (int first = keys.begin; first < keys.end; first += kWarpThreads) {
    const int key = smaller(first + lane_index(), keys.end - 1);
    const bool visible = first + lane_index() < keys.end && shows(query, key);
    if (__any_sync(kWholeWarp, visible) && visit(key, visible)) return;
  }
}

// A row's weights are exp(logit - reference) / sum, with its sink counted.
struct Softmax {
  float reference;
  double sum;

  ATTENTILE_DEVICE double normaliser() const { return sum == 0 ? 0 : 1 / sum; }
  ATTENTILE_DEVICE float log_sum() const { return logf(static_cast<float>(sum)); }
};

ATTENTILE_DEVICE float weight_of(float logit, float reference) {
  return logit == -kInfinity ? 0 : expf(logit - reference);
}

// The online softmax. add(key, visible, weight, correction) first multiplies what it holds by the
// correction, and returns true if it needs no more keys.
template <typename Query, typename Add>
ATTENTILE_DEVICE Softmax sweep(const Query& query, Add add) {
  float reference = query.sink();
  double sum = lane_index() == 0 ? weight_of(reference, reference) : 0;
  for_visible_keys(query, [&](int key, bool visible) {
    const float logit = visible ? logit_of(query, key).logit : -kInfinity;
    const float moved = fmaxf(reference, warp_maximum(logit));
    const float correction = moved == reference ? 1 : expf(reference - moved);
    const float weight = weight_of(logit, moved);
    reference = moved;
    sum = sum * correction + weight;
    return __any_sync(kWholeWarp, isnan(sum)) || add(key, visible, weight, correction);
  });
  sum = warp_total(sum);
  return {sum == 0 ? 0 : reference, sum};
}

// Leaves the row's result in `sums`. The Softmax is whole only if it is asked for.
template <typename Query>
ATTENTILE_DEVICE Softmax attend(const Query& query, ColumnSums& sums, bool whole_softmax) {
  const Softmax softmax = sweep(query, [&](int key, bool visible, float weight, float correction) {
    sums.multiply(correction);
    const FeatureRow value = query.value(key).only_if(visible);
    const double factor = double{weight} * query.dropout_gain(key);
    const bool float8 = Scaled<Query> && value.type == ElementType::float8;
    float8 ? sums.add_float8(value, factor) : sums.add(value, factor);
    return !whole_softmax && sums.all_nan();
  });
  sums.multiply(softmax.normaliser());
  if constexpr (Scaled<Query>) sums.multiply(query.value_scale());
  return softmax;
}

}  // namespace attentile::cuda::exact
