// The softmax of rows that arrive a tile at a time, without the search for each tile's maximum.
#pragma once

#include "attention/gpu/online_softmax.cuh"

namespace attentile::cuda {

// Weights are relative to a reference logit, at first the maximum of the first tile. Later tiles
// try the same reference, and their sum, which is needed anyway, shows whether a weight came out
// too large. Only then is the tile done again. So unlike OnlineSoftmax it must keep the scores,
// and write its weights while no product reads the earlier ones.
template <typename Element>
class SpeculativeSoftmax {
 public:
  // These three turn scores into weights, and want a positive `scale`.
  template <int kKeys>
  ATTENTILE_DEVICE void begin(Accumulator<kKeys>& scores, float scale,
                              Fragments<Element, kKeys>& weights) {
    find_maxima(scores, scale, reference_);
    weigh(scores, adopt_references(scores, scale, true), weights, sum_);
  }

  // It fails for a whole warp or not at all, and then the tile must go to `update`.
  template <int kKeys>
  ATTENTILE_DEVICE bool attempt(const Accumulator<kKeys>& scores, float scale,
                                Fragments<Element, kKeys>& weights) {
    if (!settled_) [[unlikely]]
      return false;
    float sums[kThreadRows];
    weigh(scores, scale * kLog2E, weights, sums);
    // Not their sum, in which one row's NaN would hide the other's overflow.
    const bool too_large = __any_sync(kWholeWarp, fmaxf(sums[0], sums[1]) > kLargestSum);
    weights.pin_all();  // or their rounding would sink behind the vote
    if (too_large) [[unlikely]]
      return false;
    sum_[0] += sums[0];
    sum_[1] += sums[1];
    return true;
  }

  // What earlier weights gave must then be multiplied by `correction`.
  template <int kKeys>
  ATTENTILE_DEVICE void update(Accumulator<kKeys>& scores, float scale,
                               Fragments<Element, kKeys>& weights,
                               float (&correction)[kThreadRows]) {
    float maxima[kThreadRows];
    find_maxima(scores, scale, maxima);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float moved = fmaxf(reference_[r], maxima[r]);
      correction[r] = moved == -kInfinity ? 1 : fast_exp2((reference_[r] - moved) * kLog2E);
      reference_[r] = moved;
    }
    const bool calm = fminf(correction[0], correction[1]) > kCalmCorrection;
    float sums[kThreadRows];
    weigh(scores, adopt_references(scores, scale, calm), weights, sums);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) sum_[r] = fmaf(sum_[r], correction[r], sums[r]);
  }

  ATTENTILE_DEVICE float reference(int r) const { return reference_[r]; }

  // For the whole warp.
  ATTENTILE_DEVICE float sum(int r) const { return row_total(sum_[r]); }

 private:
  // Weights must fit float16, and leave float32's range to the values in bfloat16.
  static constexpr float kLargestSum = 0x1p15F;
  // Logits that climb from tile to tile, as ALiBi's do, would make every attempt fail.
  static constexpr float kCalmCorrection = 0x1p-6F;

  template <int kKeys>
  static ATTENTILE_DEVICE void find_maxima(Accumulator<kKeys>& scores, float scale,
                                           float (&maxima)[kThreadRows]) {
    find_peaks(scores, scale, maxima);
#pragma unroll
    for (float& each : maxima) each = row_maximum(each);
  }

  // Returns the gain for `weigh`. A reference too large to fold is subtracted from the scores here.
  template <int kKeys>
  ATTENTILE_DEVICE float adopt_references(Accumulator<kKeys>& scores, float scale, bool calm) {
    float unfolded[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const bool folds = fabsf(reference_[r]) <= kLargestFoldedReference;
      shift_[r] = folds ? -reference_[r] * kLog2E : 0;
      unfolded[r] = folds || reference_[r] == -kInfinity ? 0 : reference_[r];
      calm = calm && folds;
    }
    settled_ = __all_sync(kWholeWarp, calm);
    if (settled_ || __all_sync(kWholeWarp, unfolded[0] == 0 && unfolded[1] == 0)) [[likely]]
      return scale * kLog2E;
    scores.for_each(
        [&](float& score, int r, int) { score = __fmul_rn(score, scale) - unfolded[r]; });
    return kLog2E;
  }

  template <int kKeys>
  ATTENTILE_DEVICE void weigh(const Accumulator<kKeys>& scores, float gain,
                              Fragments<Element, kKeys>& weights,
                              float (&sums)[kThreadRows]) const {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const int r = i % kThreadRows;
      const float first = fast_exp2(fmaf(scores.values[2 * i], gain, shift_[r]));
      const float second = fast_exp2(fmaf(scores.values[2 * i + 1], gain, shift_[r]));
      sums[r] = (i < kThreadRows ? first : sums[r] + first) + second;
      weights.words[i] = pack_pair<Element>(first, second);
    }
  }

  float reference_[kThreadRows];  // -inf until the row sees a key
  float sum_[kThreadRows];        // over this thread's columns
  float shift_[kThreadRows];
  bool settled_;  // the whole warp may try its references on the next tile
};

}  // namespace attentile::cuda
