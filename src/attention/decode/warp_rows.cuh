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
        task_(task),
        sequence_(sequence),
        first_row_(first_row),
        first_column_(first_column),
        scale_(scale) {
    Range<int> common{0, INT_MAX};
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      seen_[r] = task.keys_of(call, sequence, first_row + own_row(r));
      const bool sloped = call.modifiers.alibi_slopes.present();
      slopes_[r] = sloped ? alibi_slope(call.modifiers, task_.item, place(r).head) : 0;
      if (is_real(r)) common = common.intersect(seen_[r]);
    }
    bounds_ = warp_bounding_range(seen_[0].bounding_range(seen_[1]));
    plain_ = warp_intersection(common);
    if (call.hides_within_ranges()) plain_ = {};
    const auto kept = [](RowBlock block) {
      return RowBlock{block.data, Tier::kept(block.first_step)};
    };
    const int column_bytes = first_column * sizeof(typename Tier::Stored);
    queries_ = kept(RowBlock::of_queries_or_values() + first_row * tiles.query_pitch);
    keys_ = kept(RowBlock::of_keys());
    values_ = kept(RowBlock::of_queries_or_values() + column_bytes * kBlockRows);
    outputs_.clear();
  }

  ATTENTILE_DEVICE void start_afresh() {
    softmax_ = {};
    outputs_.clear();
  }

  // Both offsets are of 16 rows in shared memory.
  ATTENTILE_DEVICE void attend(int first_key, int keys_offset, int values_offset) {
    const bool plain = plain_.covers(first_key, kKeys);
    if (!plain && bounds_.intersect({first_key, first_key + kKeys}).empty()) [[unlikely]]
      return;
    Scores scores = multiply_keys<Tier>(queries_, keys_ + keys_offset, tiles_.query_pitch);
    scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, scale_); });
    SeenKeys seen;
    if (call_.modified || !plain) [[unlikely]] {
      if (call_.modified) modify(scores, first_key);
      if (!plain) seen = hide(scores, first_key);
    }
    float correction[kThreadRows];
    if (softmax_.update(scores, 1, correction)) [[unlikely]] {
      outputs_.for_each([&](float& value, int r, int) { value *= correction[r]; });
    }
    add_values<Tier>(outputs_, scores, seen, values_ + values_offset, columns());
  }

  // Writes the real rows as Partial reads them. Other rows' keys may have left NaN in one that saw
  // none.
  ATTENTILE_DEVICE void store(float* first_row, bool spoiled) const {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float sum = spoiled ? NAN : row_total(softmax_.totals().partial_sum[r]);
      if (!is_real(r)) continue;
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
  ATTENTILE_DEVICE bool is_real(int r) const { return first_row_ + own_row(r) < task_.rows; }
  ATTENTILE_DEVICE Task::Place place(int r) const {
    return task_.place(call_, is_real(r) ? first_row_ + own_row(r) : 0);
  }
  ATTENTILE_DEVICE int columns() const {
    return smaller(tiles_.warp_columns, tiles_.columns - first_column_);
  }

  ATTENTILE_DEVICE void modify(Scores& scores, int first_key) const {
    const ScoreModifiers& modifiers = call_.modifiers;
    const int origin = first_key + thread_first_column();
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
        const auto [head, query] = place(r);
        const float bias = read_number(
            modifiers.bias, modifiers.bias.offset(task_.item, head, query, origin + column));
        score = Bias{bias}.apply_or_hide(score);
      });
    }
    if (modifiers.alibi_slopes.present()) {
      scores.for_each([&](float& score, int r, int column) {
        const auto distance =
            static_cast<float>(sequence_.query_offset() + (place(r).query - origin));
        score = Alibi{slopes_[r]}.apply(score, distance - static_cast<float>(column));
      });
    }
  }

  ATTENTILE_DEVICE SeenKeys hide(Scores& scores, int first_key) const {
    const int origin = first_key + thread_first_column();
    scores.for_each([&](float& score, int r, int column) {
      const auto [head, query] = place(r);
      const bool kept =
          seen_[r].covers(origin + column, 1) &&
          (!call_.mask.present() || call_.mask.at(task_.item, head, query, origin + column) != 0);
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
  const Task& task_;
  const Sequence& sequence_;
  int first_row_;
  int first_column_;  // among the task's; it starts a panel
  float scale_;
  Range<int> seen_[kThreadRows];
  float slopes_[kThreadRows];
  Range<int> bounds_;  // of the warp's rows' keys
  Range<int> plain_;   // keys that all its real rows see
  RowBlock queries_;
  RowBlock keys_;  // these two as if a stage started where shared memory does
  RowBlock values_;
  OnlineSoftmax softmax_;
  Outputs outputs_;
};

}  // namespace attentile::cuda::decode
