// One warp's 16 rows of a task, and their online softmax over the keys that the warp is given.
#pragma once

#include <climits>

#include "attention/decode/float8_products.cuh"
#include "attention/decode/products.cuh"
#include "attention/gpu/modifiers.cuh"
#include "attention/gpu/online_softmax.cuh"
#include "base/cuda/tile/warp_reductions.cuh"

namespace attentile::cuda::decode {

template <typename Tier>
class WarpRows {
  static constexpr int kKeys = DecodeTiles::kWarpKeys;

 public:
  ATTENTILE_DEVICE WarpRows(const Parameters& call, const DecodeTiles& tiles, const Task& task,
                            const Sequence& sequence, int first_row, int first_column, float scale)
      : call_(call),
        tiles_(tiles),
        item_(task.item),
        first_column_(first_column),
        scale_(scale),
        query_offset_(sequence.query_offset()) {
    Range<int> common{0, INT_MAX};
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int row = first_row + own_row(r);
      real_[r] = row < task.rows;
      seen_[r] = task.keys_of(call, sequence, row);
      places_[r] = task.place(call, real_[r] ? row : 0);
      const bool sloped = call.modifiers.alibi_slopes.present();
      slopes_[r] = sloped ? alibi_slope(call.modifiers, item_, places_[r].head) : 0;
      if (real_[r]) common = common.intersect(seen_[r]);
    }
    bounds_ = warp_bounding_range(seen_[0].bounding_range(seen_[1]));
    plain_ = warp_intersection(common);
    if (call.hides_within_ranges()) plain_ = {};
    outputs_.clear();
  }

  // The three pointers are to the first of 16 rows in shared memory.
  ATTENTILE_DEVICE void attend(int first_key, const char* queries, const char* keys,
                               const char* values) {
    if (bounds_.intersect({first_key, first_key + kKeys}).empty()) return;
    Scores scores = multiply_keys<Tier>(queries, keys, tiles_.query_pitch);
    make_logits(scores, first_key);
    const SeenKeys seen = plain_.covers(first_key, kKeys) ? SeenKeys{} : hide(scores, first_key);
    float correction[kThreadRows];
    if (softmax_.update(scores, 1, correction)) [[unlikely]] {
      outputs_.for_each([&](float& value, int r, int) { value *= correction[r]; });
    }
    add_values<Tier>(outputs_, scores, seen,
                     values + first_column_ * sizeof(typename Tier::Stored) * kBlockRows,
                     columns());
  }

  // Writes the real rows as Partial reads them. Other rows' keys may have left NaN in one that saw
  // none.
  ATTENTILE_DEVICE void store(float* first_row, bool spoiled) const {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float sum = spoiled ? NAN : row_total(softmax_.totals().partial_sum[r]);
      if (!real_[r]) continue;
      float* const row = first_row + own_row(r) * tiles_.partial_pitch();
      if (first_column_ + thread_first_column() == 0) {
        *reinterpret_cast<float2*>(row + tiles_.columns) = {softmax_.totals().reference[r], sum};
      }
      const auto output = [&](int column) {
        constexpr float kFactor = Tier::kFloat8 && !Tier::kFloat32 ? 1 / kWeightGain : 1;
        return sum == 0 ? 0 : outputs_.at(r, column) * kFactor;
      };
      if constexpr (Tier::kFloat8) {  // of each 16 columns, the even ones came first
        for_each_column_block<16>(columns(), [&](int column) {
          *reinterpret_cast<float4*>(row + first_column_ + 2 * thread_first_column() + column) = {
              output(column), output(column + 8), output(column + 1), output(column + 9)};
        });
      } else {
        for_each_column_block<8>(columns(), [&](int column) {
          *reinterpret_cast<float2*>(row + first_column_ + thread_first_column() + column) = {
              output(column), output(column + 1)};
        });
      }
    }
  }

 private:
  static ATTENTILE_DEVICE int own_row(int r) { return lane_index() / 4 + r * 8; }
  ATTENTILE_DEVICE int columns() const {
    return smaller(tiles_.warp_columns, tiles_.columns - first_column_);
  }

  ATTENTILE_DEVICE void make_logits(Scores& scores, int first_key) const {
    const ScoreModifiers& modifiers = call_.modifiers;
    const int origin = first_key + thread_first_column();
    scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, scale_); });
    if (!call_.modified) [[likely]]
      return;
    if (call_.hides_within_ranges() || modifiers.alibi_slopes.present()) {
      // A row's range cannot tell checked_sum() whether it sees a key, so overflow turns NaN here.
      scores.for_each([](float& score, int, int) { score = fmaf(score, 0, score); });
    }
    if (modifiers.softcap.present()) {
      scores.for_each(
          [&](float& score, int, int) { score = modifiers.softcap.apply(score).logit; });
    }
    if (modifiers.bias.present()) {
      scores.for_each([&](float& score, int r, int column) {
        if (!seen_[r].covers(origin + column, 1)) return;
        const auto [head, query] = places_[r];
        const float bias =
            read_number(modifiers.bias, modifiers.bias.offset(item_, head, query, origin + column));
        score = Bias{bias}.apply_or_hide(score);
      });
    }
    if (modifiers.alibi_slopes.present()) {
      scores.for_each([&](float& score, int r, int column) {
        const auto distance = static_cast<float>(query_offset_ + (places_[r].query - origin));
        score = Alibi{slopes_[r]}.apply(score, distance - static_cast<float>(column));
      });
    }
  }

  ATTENTILE_DEVICE SeenKeys hide(Scores& scores, int first_key) const {
    const int origin = first_key + thread_first_column();
    scores.for_each([&](float& score, int r, int column) {
      const auto [head, query] = places_[r];
      const bool kept =
          seen_[r].covers(origin + column, 1) &&
          (!call_.mask.present() || call_.mask.at(item_, head, query, origin + column) != 0);
      score = kept ? score : -kInfinity;
    });
    const unsigned same_keys = 0x11111111U << lane_index() % 4;
    SeenKeys seen;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = i / 2 * 8 + i % 2;
      const bool sees = scores.at(0, column) != -kInfinity || scores.at(1, column) != -kInfinity;
      seen.masks[i] = (__ballot_sync(kWholeWarp, sees) & same_keys) != 0 ? ~0U : 0;
    }
    return seen;
  }

  const Parameters& call_;
  const DecodeTiles& tiles_;
  int item_;
  int first_column_;  // among the task's; it starts a panel
  float scale_;
  int64_t query_offset_;
  bool real_[kThreadRows];
  Range<int> seen_[kThreadRows];
  Task::Place places_[kThreadRows];
  float slopes_[kThreadRows];
  Range<int> bounds_;  // of the warp's rows' keys
  Range<int> plain_;   // keys that all its real rows see
  OnlineSoftmax softmax_;
  Outputs outputs_;
};

}  // namespace attentile::cuda::decode
