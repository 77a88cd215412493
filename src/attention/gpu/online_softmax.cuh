// The softmax of rows that arrive a tile at a time.
#pragma once

#include "base/cuda/ptx/arithmetic.cuh"
#include "base/cuda/tile/register_tile.cuh"

namespace attentile::cuda {

// A weight is normally one multiply-add and an exp2: score * scale * log2(e) - reference * log2(e).
// Past this size the rounding of the second term would show, so the reference is subtracted first.
inline constexpr float kLargestFoldedReference = 512;

// The largest logit among this thread's columns, in four chains that the pipeline can overlap.
template <int kKeys>
ATTENTILE_DEVICE void find_peaks(Accumulator<kKeys>& scores, float scale,
                                 float (&peak)[kThreadRows]) {
  float chains[kThreadRows][2];
  scores.for_each([&](float& score, int r, int column) {
    float& chain = chains[r][column % 2];
    chain = column < 2 ? score : fmaxf(chain, score);
  });
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r)
    peak[r] = __fmul_rn(fmaxf(chains[r][0], chains[r][1]), scale);
}

// Weights are relative to a reference logit that trails the row's maximum: it moves only when a
// weight would pass 2^8, which even float16 holds with room to spare. After the first tile that is
// rare, so most tiles need no shuffle and leave the output's scale alone.
class OnlineSoftmax {
 public:
  struct Totals {
    float reference[kThreadRows];
    float partial_sum[kThreadRows];  // over this thread's columns
  };

  ATTENTILE_DEVICE OnlineSoftmax() {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      totals_.reference[r] = ceiling_[r] = -kInfinity;
      totals_.partial_sum[r] = shift_[r] = 0;
    }
  }

  // Turns scores into weights. `scale` must be positive. If it returns true, as it does for a
  // whole warp or not at all, what earlier weights gave must be multiplied by `correction`.
  template <int kKeys>
  ATTENTILE_DEVICE bool update(Accumulator<kKeys>& scores, float scale,
                               float (&correction)[kThreadRows]) {
    float peak[kThreadRows];
    find_peaks(scores, scale, peak);
    float gain = scale * kLog2E;
    const bool moved = __any_sync(kWholeWarp, peak[0] > ceiling_[0] || peak[1] > ceiling_[1]);
    if (moved) [[unlikely]] {
      float unfolded[kThreadRows];
      move_references(peak, correction, unfolded);
      if (__any_sync(kWholeWarp, unfolded[0] != 0 || unfolded[1] != 0)) {
        scores.for_each(
            [&](float& score, int r, int) { score = __fmul_rn(score, scale) - unfolded[r]; });
        gain = kLog2E;
      }
    }
    scores.for_each([&](float& score, int r, int) {
      score = fast_exp2(fmaf(score, gain, shift_[r]));
      totals_.partial_sum[r] += score;
    });
    return moved;
  }

  ATTENTILE_DEVICE const Totals& totals() const { return totals_; }

 private:
  static constexpr float kHeadroom = 8 * kLn2;

  ATTENTILE_DEVICE void move_references(const float (&peak)[kThreadRows],
                                        float (&correction)[kThreadRows],
                                        float (&unfolded)[kThreadRows]) {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float reference = fmaxf(totals_.reference[r], row_maximum(peak[r]));
      const float finite = reference == -kInfinity ? 0 : reference;
      const bool folds = fabsf(finite) <= kLargestFoldedReference;
      correction[r] = fast_exp2((totals_.reference[r] - finite) * kLog2E);
      totals_.partial_sum[r] *= correction[r];
      totals_.reference[r] = reference;
      shift_[r] = folds ? -finite * kLog2E : 0;
      unfolded[r] = folds ? 0 : finite;
      // A row that cannot fold its reference comes through here for every tile that it sees.
      ceiling_[r] = folds ? reference + kHeadroom : -kInfinity;
    }
  }

  Totals totals_;
  float ceiling_[kThreadRows];
  float shift_[kThreadRows];
};

}  // namespace attentile::cuda
