// The warpgroup that computes a synchronous sweep's weights, scores and denominators.
#pragma once

#include "linear/gpu/scores.cuh"

namespace attentile::cuda::linear_kernels {

template <typename Products, typename Element, typename Block>
class ScoringGroup {
  static constexpr int kPieces = pieces_of(kTypeOf<Element>);
  static constexpr int kPanels = Block::kPanels;
  using Tiles = ChunkTiles<kPieces, kPanels>;
  using Numbers = ChunkNumbers<kPanels>;

 public:
  ATTENTILE_DEVICE ScoringGroup(const Block& block, NonFiniteFlag& non_finite)
      : block_(block),
        sweep_(block.sweep),
        non_finite_(non_finite),
        weight_maker_(sweep_, block.head_id, block.weights_end()),
        rows_(static_cast<int>(smaller(block.x_end, block.end) - block.begin)),
        holds_sum_(block.holds_key_sum()) {
    load_weights(0);
    if (holds_sum_) read_sum();
  }

  ATTENTILE_DEVICE void load_weights(int n) {
    if (makes_weights() && n < block_.chunks) {
      weight_maker_.load(block_.begin + block_.first_row(n));
    }
  }

  // After the chunk's load_weights(). A barrier must come between this and its take().
  ATTENTILE_DEVICE void prepare(Numbers& numbers) {
    if (makes_weights()) log2_decay_ += weight_maker_.make(numbers.weights);
    if (!holds_sum_) return;
#pragma unroll
    for (int i = 0; i < kPanels; ++i) sum_[i].write(numbers.key_sum[i], 1, 0, kSide);
  }

  // Calls meanwhile(panel) for each panel of x, if it can while the tensor cores work on it.
  template <typename Meanwhile>
  ATTENTILE_DEVICE void take(int n, const Tiles& tiles, Numbers& numbers,
                             SplitPanel<kPieces>& stored, Meanwhile meanwhile) {
    float totals[kThreadRows] = {};
    if (sweep_.emits && block_.normalizes()) add_earlier_keys(tiles, numbers, totals);
    if (sweep_.emits && sweep_.absorbs) {
      Square scores;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const Square part =
            Products::multiply_shared(tiles.x(panel), tiles.y(panel), [&] { meanwhile(panel); });
        panel == 0 ? void(scores = part) : add(scores, part);
      }
      weigh_scores(block_, scores, numbers.weights);
      hide_unreached(scores);
      if (block_.normalizes()) {
        scores.for_each([&](float value, int r, int) { totals[r] += value; });
      }
      SplitFragments<kPieces> pieces;
      pieces.split(scores);
      pieces.store(stored);
    } else {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) meanwhile(panel);
    }
    if (Block::kGeneral && sweep_.emits) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r)
        finish_row(block_.first_row(n), thread_row(r), totals[r], numbers);
    }
    if (holds_sum_ && sweep_.absorbs) absorb_keys(tiles, numbers.weights);
  }

  ATTENTILE_DEVICE void finish() const {
    if (holds_sum_ && block_.owns_sum(sweep_)) write_sum();
    if (!block_.decays() || !sweep_.segment_decay.present()) return;
    block_.write_segment_decay(log2_decay_, __any_sync(kWholeWarp, weight_maker_.has_met_reset()));
  }

 private:
  static ATTENTILE_DEVICE bool makes_weights() {
    return Block::kGeneral && group_thread() < kWarpThreads;
  }

  static ATTENTILE_DEVICE void add_earlier_keys(const Tiles& tiles, const Numbers& numbers,
                                                float (&totals)[kThreadRows]) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      SplitFragments<kPieces> x;
      x.load(tiles.x(panel));
      x.add_times(numbers.key_sum[panel], totals);
    }
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) totals[r] *= numbers.weights.from_state[thread_row(r)];
  }

  ATTENTILE_DEVICE void hide_unreached(Square& scores) const {
    const int diagonal = thread_row(0) - thread_first_column();
    if (sweep_.reversed()) {
      scores.for_each(
          [&](float& value, int r, int j) { value = j - 8 * r >= diagonal ? value : 0; });
    } else {
      scores.for_each(
          [&](float& value, int r, int j) { value = j - 8 * r <= diagonal ? value : 0; });
    }
  }

  ATTENTILE_DEVICE void finish_row(int first, int row, float share_of_total, Numbers& numbers) {
    float factor = numbers.weights.x_factor[row];
    if (block_.normalizes()) {
      const NormalizedRow normalized(sweep_, factor, row_total(share_of_total), non_finite_);
      factor = normalized.factor;
      const HeadView& saved = sweep_.denominators;
      if (saved.present() && block_.u_slice + thread_first_column() == 0 && first + row < rows_) {
        denominators_[(block_.begin + first + row) * saved.layout.row] = normalized.denominator;
      }
    }
    if (thread_first_column() == 0) numbers.result_factor[row] = factor;
  }

  ATTENTILE_DEVICE void absorb_keys(const Tiles& tiles, const ChunkWeights& weights) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      SplitFragments<kPieces> keys;
      keys.load_transposed(tiles.y(panel));
      sum_[panel].absorb(keys, weights);
    }
  }

  ATTENTILE_DEVICE void read_sum() {
    denominators_ = sweep_.denominators.template find<float>(block_.head_id, block_.x_slice);
    const HeadView& view = sweep_.start.sum;
    const float* const source = view.find<const float>(block_.head_id, block_.segment);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      sum_[panel].read(source, view.layout.row, block_.first_x + panel * kSide, sweep_.x_columns);
      for (float& value : sum_[panel].values) value += block_.fresh_state();
    }
  }

  ATTENTILE_DEVICE void write_sum() const {
    const HeadView& view = sweep_.end.sum;
    float* const target = view.find<float>(block_.head_id, block_.segment);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      for (const float value : sum_[panel].values) non_finite_.check(value);
      sum_[panel].write(target, view.layout.row, block_.first_x + panel * kSide, sweep_.x_columns);
    }
  }

  const Block& block_;
  const Sweep& sweep_;
  NonFiniteFlag& non_finite_;
  WeightMaker<Element> weight_maker_;
  int rows_;  // of x in the segment
  bool holds_sum_;
  double log2_decay_ = 0;
  float* denominators_ = nullptr;
  SumPanel sum_[kPanels] = {};
};

}  // namespace attentile::cuda::linear_kernels
