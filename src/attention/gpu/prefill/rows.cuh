// What a thread of a prefill kernel does for its two rows: their logits, and their results. The
// rows are `first_row` + thread_row(r) of the work's tile.
#pragma once

#include "attention/gpu/global_rows.cuh"
#include "attention/gpu/modifiers.cuh"
#include "attention/gpu/prefill/work.cuh"

namespace attentile::cuda::prefill {

// Which of this thread's columns its rows see, in a tile of keys.
template <int kKeys>
class ShownColumns {
 public:
  ATTENTILE_DEVICE void find(const Call& call, const Work& work, int first_row, int first_key) {
    const int own_key = first_key + fresh_thread_index() % 4 * 2;
    const auto before = [&](int key) {
      const int keys = clamped(key - own_key, 0, kKeys);
      return static_cast<uint32_t>((uint64_t{1} << (keys / 8 * 2 + smaller(keys % 8, 2))) - 1);
    };
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const Range<int> visible = work.visible(call, first_row + thread_row(r));
      bits_[r] = before(larger(visible.end, 0)) & ~before(visible.begin);
    }
  }

  // Sets the other logits to -inf, whatever they were.
  ATTENTILE_DEVICE void hide_others(Accumulator<kKeys>& logits) const {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
#pragma unroll
      for (int bit = 0; bit < kKeys / 4; ++bit) {
        if ((bits_[r] & 1U << bit) == 0) logits.at(r, bit / 2 * 8 + bit % 2) = -kInfinity;
      }
    }
  }

 private:
  static_assert(kKeys <= 128);
  uint32_t bits_[kThreadRows];
};

// For a call that is `modified`. Returns the positive factor that the logits still lack.
template <int kKeys, typename Tanh>
ATTENTILE_DEVICE float modify_scores(Accumulator<kKeys>& scores, const Call& call, const Work& work,
                                     int first_row, int first_key, Tanh tanh) {
  const ScoreModifiers& modifiers = call.modifiers;
  const bool has_slopes = modifiers.alibi_slopes.present();
  float factor = work.scale;
  if (modifiers.softcap.present()) {
    const float gain = factor * modifiers.softcap.inverse;
    scores.for_each([&](float& score, int, int) { score = tanh(score * gain); });
    factor = modifiers.softcap.cap;
    if (!has_slopes) return factor;
  }
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    const auto [head, query] = work.place(call, first_row + thread_row(r));
    const Alibi alibi{has_slopes ? alibi_slope(modifiers, work.item, head) : 0};
    const auto distance =
        static_cast<float>(work.position + (query - first_key - thread_first_column()));
    scores.for_each([&](float& score, int of_row, int column) {
      if (of_row != r) return;
      const float logit = __fmul_rn(score, factor);
      // A product that overflowed becomes NaN, and so takes the exact route.
      score = alibi.apply(fmaf(logit, 0, logit), distance - static_cast<float>(column));
    });
  }
  return 1;
}

// For the whole warp. `sums` are the rows' totals of exp(logit - reference). The results of a split
// tile go to the workspace, and its first part counts the sinks.
template <typename Element, int kColumns>
ATTENTILE_DEVICE void store_results(const Call& call, const Work& work, int first_row,
                                    Accumulator<kColumns>& output,
                                    const float (&references)[kThreadRows],
                                    const float (&sums)[kThreadRows]) {
  const bool split = work.parts > 1;
  const auto slot_of = [&](int row) { return work.slot * call.tiling.tile_rows.value() + row; };
  float factors[kThreadRows];
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    const int row = first_row + thread_row(r);
    const Work::Place place = work.place(call, row);
    RowResult result{references[r], sums[r], fast_reciprocal(sums[r])};
    if (sums[r] == 0) [[unlikely]] {
      const float sum = checked_sum(0, work.visible(call, row));
      result = {references[r], sum, sum};
    }
    if (call.modifiers.sinks.present() && work.part == 0) [[unlikely]]
      result = finish_row(call.modifiers, work.item, place.head, result.reference, result.sum);
    factors[r] = result.factor * work.value_scale;
    if (row >= work.rows || fresh_thread_index() % 4 != 0) continue;
    const float log_sum = __logf(result.sum);
    if (split) {
      call.part_statistics[slot_of(row)] = {result.reference, log_sum};
    } else if (call.lse.present()) {
      call.lse.at(work.item, place.head, work.first_token + place.query) =
          result.reference + log_sum;
    }
  }
  clear_rows(output, sums[0] == 0, sums[1] == 0);
  const auto place_of = [&](int own_row) {
    const int row = first_row + own_row;
    return split ? static_cast<Element*>(call.part_results) + slot_of(row) * call.out.columns
                 : work.result_row<Element>(call, work.place(call, row));
  };
  scatter_rows<Element>(call.out, work.rows - first_row, place_of, output, factors);
}

}  // namespace attentile::cuda::prefill
