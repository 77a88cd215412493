// The ring sweep's warpgroups that prepare the operands with the features of k, which are x and y,
// or else u. They apply the feature map in place, and hold the state's sum.
#pragma once

#include "linear/hopper/mapped_fragments.cuh"
#include "linear/hopper/ring_shared.cuh"

namespace attentile::cuda::linear_kernels {

// The panels of y and then of x are dealt to two groups, which run the same instructions. A group
// with a panel of y or u holds that part of the sum.
template <typename Block>
class KeyGroup {
  static constexpr bool kOfU = Block::kKeySized;
  static constexpr int kPanels = Block::kPanels;
  static constexpr int kAbsorbedPanels = kOfU ? 1 : kPanels;
  using Shared = RingShared<kPanels>;

 public:
  static constexpr int kGroups = kOfU ? 1 : 2;

  ATTENTILE_DEVICE KeyGroup(const Block& block, Shared& shared, int group)
      : block_(block),
        sweep_(block.sweep),
        shared_(shared),
        panel_(group % kAbsorbedPanels),
        first_(kOfU ? block.first_u : block.first_x + panel_ * kSide),
        features_(static_cast<int>(kOfU ? sweep_.u_columns : sweep_.x_columns)),
        tokens_(block.tokens_before(block.y_end)),
        x_tokens_(block.tokens_before(block.x_end)),
        published_row_(thread_row(lane_index() / 2 % 2)),
        holds_sum_(block.holds_sum() && group < kAbsorbedPanels),
        first_turn_(sweep_.absorbs && group < kAbsorbedPanels ? 0 : 1),
        end_turn_(!kOfU && sweep_.emits && block.maps() && (kPanels == 2 || group == 1) ? 2 : 1) {}

  ATTENTILE_DEVICE void run() {
    if (holds_sum_) read_sum();
    for (int n = 0; n < block_.chunks; ++n) {
      const int slot = shared_.await_copies(n);
      if (holds_sum_) publish_sum(n, slot);
#pragma unroll 1
      for (int turn = first_turn_; turn < end_turn_; ++turn) take(n, slot, !kOfU && turn == 1);
      shared_.chunks.publish(n);
    }
    if (!holds_sum_ || !block_.owns_sum(sweep_)) return;
    write_sum(sweep_.end.sum, block_.segment);
    for (const float value : sum_.values) shared_.non_finite.check(value);
  }

 private:
  ATTENTILE_DEVICE void take(int n, int slot, bool of_x) {
    SplitPanel<1>& stored =
        shared_.tiles[slot].panels[kOfU ? 2 * kPanels : panel_ + (of_x ? 0 : kPanels)];
    SplitFragments<1> panel;  // with a column for each token
    panel.load_transposed(stored);
    // Shared memory is slow to answer beside the products, so these are asked for early.
    const VectorFragments to_sum = shared_.vectors[slot].to_sum.load();
    const Fading fading = shared_.numbers[slot].weights.fading;
    if (block_.maps()) {
      map_fragments(panel, block_.has_elu(), features_ - first_,
                    (of_x ? x_tokens_ : tokens_) - block_.first_row(n));
      panel.store_transposed(stored);
    }
    if (!holds_sum_ || of_x) return;
    float added[kThreadRows] = {};
    to_sum.add_product(panel, added);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) sum_.values[r] = fading.apply(sum_.values[r], added[r]);
  }

  // As it is before the chunk. The four threads that share two rows each write one piece of one.
  ATTENTILE_DEVICE void publish_sum(int n, int slot) const {
    const float value = lane_index() % 4 < 2 ? sum_.values[0] : sum_.values[1];
    if constexpr (kOfU) {
      if (lane_index() % 2 == 0) shared_.numbers[slot].key_sum[0][published_row_] = value;
    } else {
      shared_.vectors[slot].key_sum[panel_].set(published_row_, lane_index() % 2, value);
    }
    if (block_.traces() && sweep_.traces(block_.chunk(n), n == 0)) {
      write_sum(sweep_.trace.sum, sweep_.trace_part(block_.chunk(n)));
    }
  }

  ATTENTILE_DEVICE void read_sum() {
    const HeadView& view = sweep_.start.sum;
    sum_.read(view.find<const float>(block_.head_id, block_.segment), view.layout.row, first_,
              features_);
    for (float& value : sum_.values) value += block_.fresh_state();
  }

  ATTENTILE_DEVICE void write_sum(const HeadView& view, int64_t part) const {
    sum_.write(view.find<float>(block_.head_id, part), view.layout.row, first_, features_);
  }

  const Block& block_;
  const Sweep& sweep_;
  Shared& shared_;
  int panel_;
  int first_;  // feature
  int features_;
  int tokens_;  // that y and u have in the segment
  int x_tokens_;
  int published_row_;
  bool holds_sum_;
  // Turn 0 is for its panel of y or u, and turn 1 for its panel of x.
  int first_turn_;
  int end_turn_;
  SumPanel sum_ = {};
};

}  // namespace attentile::cuda::linear_kernels
