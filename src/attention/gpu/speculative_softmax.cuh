// The softmax of rows that arrive a tile at a time, without the search for each tile's maximum.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/gpu/online_softmax.cuh"

namespace attentile::cuda {

// Turns a pair of scores into the base-2 exponents of their weights. Other forms may fail.
struct Scaled {
  float gain;

  ATTENTILE_DEVICE float2 exponents(float first, float second, float shift) const {
    return {fmaf(first, gain, shift), fmaf(second, gain, shift)};
  }
  static ATTENTILE_DEVICE bool failed() { return false; }
};

// Weights are relative to a reference logit, at first the maximum of the first tile. Later tiles
// try the same reference, and their sum, which is needed anyway, shows whether a weight came out
// too large. Only then is the tile done again. So unlike OnlineSoftmax it must keep the scores,
// and write its weights while no product reads the earlier ones.
//
// If `kForesees`, rows whose first logits are widely spread make no attempts at all. That pays
// where one warp's failure holds up the whole block.
template <typename Element, bool kForesees>
class SpeculativeSoftmax {
 public:
  // These three turn scores into weights, and want a positive `scale`.
  template <int kKeys>
  ATTENTILE_DEVICE void begin(Accumulator<kKeys>& scores, float scale,
                              Fragments<Element, kKeys>& weights) {
    spread_ = kForesees && are_spread(scores, scale);
    find_maxima(scores, scale, reference_);
    weigh(scores, adopt_references(scores, scale, true), weights, sum_);
  }

  // It fails for a whole warp or not at all, and then the tile must go to `update`. What `finish`
  // does to the weights hides behind the exponentials.
  template <int kKeys, typename Form, typename Finish>
  ATTENTILE_DEVICE bool attempt(const Accumulator<kKeys>& scores, Form form,
                                Fragments<Element, kKeys>& weights, Finish finish) {
    if (!settled_) [[unlikely]]
      return false;
    float sums[kThreadRows];
    weigh(scores, form, weights, sums);
    finish();
    // Not their sum, in which one row's NaN would hide the other's overflow.
    const bool failed =
        __any_sync(kWholeWarp, (fmaxf(sums[0], sums[1]) > kLargestSum) | form.failed());
    weights.pin_all();  // or their rounding would sink behind the vote
    if (failed) [[unlikely]]
      return false;
    sum_[0] += sums[0];
    sum_[1] += sums[1];
    return true;
  }

  // It calls correct(factors), which must multiply what earlier weights gave by each row's factor.
  template <int kKeys, typename Correct>
  ATTENTILE_DEVICE void update(Accumulator<kKeys>& scores, float scale,
                               Fragments<Element, kKeys>& weights, Correct correct) {
    float maxima[kThreadRows];
    find_maxima(scores, scale, maxima);
    float correction[kThreadRows];
    bool calm = true;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float moved = fmaxf(reference_[r], maxima[r]);
      const float climb = reference_[r] == -kInfinity ? 0 : moved - reference_[r];
      correction[r] = fast_exp2(-climb * kLog2E);
      calm &= climb < kCalmClimb;
      reference_[r] = moved;
    }
    const Scaled form = adopt_references(scores, scale, calm);
    correct(correction);
    float sums[kThreadRows];
    weigh(scores, form, weights, sums);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) sum_[r] = fmaf(sum_[r], correction[r], sums[r]);
  }

  ATTENTILE_DEVICE bool settled() const { return settled_; }
  ATTENTILE_DEVICE float reference(int r) const { return reference_[r]; }

  // For the whole warp.
  ATTENTILE_DEVICE float sum(int r) const { return row_total(sum_[r]); }

 private:
  // Weights must fit float16. In bfloat16 they leave half of float32's range to the values.
  static constexpr int kHeadroom = std::is_same_v<Element, Float16> ? 15 : 63;
  static constexpr auto kLargestSum = static_cast<float>(uint64_t{1} << kHeadroom);
  // Logits that climb from tile to tile, as ALiBi's do, would make every attempt fail.
  static constexpr float kCalmClimb = 6 * kLn2;

  // Whether the logits differ so much that some row of the block would fail in most tiles. Each
  // thread compares two of its own. An attention sink sways too few, and masks give larger gaps.
  template <int kKeys>
  static ATTENTILE_DEVICE bool are_spread(const Accumulator<kKeys>& scores, float scale) {
    constexpr float kWideGap = 0.75F * kHeadroom * kLn2;
    const float gap = fabsf(scores.at(1, 8) - scores.at(1, 9)) * scale;
    const bool wide = gap > kWideGap && gap < kLargestFoldedReference;
    return __popc(__ballot_sync(kWholeWarp, wide)) > kWarpThreads / 4;
  }

  template <int kKeys>
  static ATTENTILE_DEVICE void find_maxima(Accumulator<kKeys>& scores, float scale,
                                           float (&maxima)[kThreadRows]) {
    find_peaks(scores, scale, maxima);
#pragma unroll
    for (float& each : maxima) each = row_maximum(each);
  }

  // Returns the form for `weigh`. A reference too large to fold is subtracted from the scores here.
  template <int kKeys>
  ATTENTILE_DEVICE Scaled adopt_references(Accumulator<kKeys>& scores, float scale, bool calm) {
    float unfolded[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const bool folds = fabsf(reference_[r]) <= kLargestFoldedReference;
      shift_[r] = folds ? -reference_[r] * kLog2E : 0;
      unfolded[r] = folds || reference_[r] == -kInfinity ? 0 : reference_[r];
      calm = calm && folds;
    }
    settled_ = __all_sync(kWholeWarp, calm && !spread_);
    if (__all_sync(kWholeWarp, unfolded[0] == 0 && unfolded[1] == 0)) [[likely]]
      return {scale * kLog2E};
    scores.for_each(
        [&](float& score, int r, int) { score = __fmul_rn(score, scale) - unfolded[r]; });
    return {kLog2E};
  }

  template <int kKeys, typename Form>
  ATTENTILE_DEVICE void weigh(const Accumulator<kKeys>& scores, Form&& form,
                              Fragments<Element, kKeys>& weights,
                              float (&sums)[kThreadRows]) const {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const int r = i % kThreadRows;
      const float2 pair = form.exponents(scores.values[2 * i], scores.values[2 * i + 1], shift_[r]);
      const float first = fast_exp2(pair.x);
      const float second = fast_exp2(pair.y);
      sums[r] = (i < kThreadRows ? first : sums[r] + first) + second;
      weights.words[i] = pack_pair<Element>(first, second);
    }
  }

  float reference_[kThreadRows];  // -inf until the row sees a key
  float sum_[kThreadRows];        // over this thread's columns
  float shift_[kThreadRows];
  bool settled_;  // the whole warp may try its references on the next tile
  bool spread_;   // it never will
};

}  // namespace attentile::cuda
