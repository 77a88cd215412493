// Prepares the ring sweep's absorbed operand with the features of k, which is y or u: applies the
// feature map in place, and holds the state's sum.
#pragma once

#include "linear/hopper/mapped_fragments.cuh"
#include "linear/hopper/ring_shared.cuh"

namespace attentile::cuda::linear_kernels {

// For one warpgroup.
template <typename Block>
class RingKeys {
  static constexpr bool kOfU = Block::kKeySized;
  static constexpr int kCount = kOfU ? 1 : Block::kPanels;
  static constexpr int kFirstPanel = (kOfU ? 2 : 1) * Block::kPanels;
  using Shared = RingShared<Block::kPanels>;

 public:
  // So many of x's first panels are mapped here too, which evens out the work of the groups.
  static constexpr int kXPanels = kOfU ? 0 : Block::kPanels - 1;

  static ATTENTILE_DEVICE bool has_work(const Block& block) {
    return (block.maps() && block.sweep.absorbs) || block.holds_sum();
  }

  ATTENTILE_DEVICE RingKeys(const Block& block, Shared& shared)
      : block_(block),
        sweep_(block.sweep),
        shared_(shared),
        first_(kOfU ? block.first_u : block.first_x),
        features_(static_cast<int>(kOfU ? sweep_.u_columns : sweep_.x_columns)),
        tokens_(block.tokens_before(block.y_end)),
        x_tokens_(block.tokens_before(block.x_end)),
        published_row_(thread_row(lane_index() / 2 % 2)) {
    if (block.holds_sum()) read_sum();
  }

  // As a group of its own.
  ATTENTILE_DEVICE void run() {
    const auto take_all = [&]<int kOfX>() {
      for (int n = 0; n < block_.chunks; ++n) {
        take<kOfX>(n, shared_.await_copies(n));
        shared_.chunks.publish(n);
      }
    };
    if (kXPanels > 0 && sweep_.emits && sweep_.absorbs) {
      take_all.template operator()<kXPanels>();
    } else {
      take_all.template operator()<0>();
    }
    finish();
  }

  // Takes the chunk's own panels, and the first kOfX of x.
  template <int kOfX = 0>
  ATTENTILE_DEVICE void take(int n, int slot) {
    if (block_.holds_sum()) publish_sum(n, slot);
    if (kOfX == 0 && !sweep_.absorbs) return;
    SplitPanel<1>* const stored = shared_.tiles[slot].panels;
    const auto place = [&](int i) { return i < kCount ? kFirstPanel + i : i - kCount; };
    SplitFragments<1> panels[kCount + kOfX];  // with a column for each token
#pragma unroll
    for (int i = 0; i < kCount + kOfX; ++i) panels[i].load_transposed(stored[place(i)]);
    // Shared memory is slow to answer beside the products, so these are asked for early.
    const VectorFragments to_sum = shared_.vectors[slot].to_sum.load();
    const Fading fading = shared_.numbers[slot].weights.fading;
    if (block_.maps()) {
      map_fragments(panels, block_.has_elu(), [&](int i) {
        return PanelExtent{features_ - first_ - i % kCount * kSide,
                           (i < kCount ? tokens_ : x_tokens_) - block_.first_row(n)};
      });
#pragma unroll
      for (int i = 0; i < kCount + kOfX; ++i) panels[i].store_transposed(stored[place(i)]);
    }
    if (!block_.holds_sum()) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float added[kThreadRows] = {};
      to_sum.add_product(panels[i], added);
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        sums_[i].values[r] = fading.apply(sums_[i].values[r], added[r]);
      }
    }
  }

  ATTENTILE_DEVICE void finish() const {
    if (!block_.holds_sum() || !block_.owns_sum(sweep_)) return;
    write_sum(sweep_.end.sum, block_.segment);
    for (const SumPanel& panel : sums_) {
      for (const float value : panel.values) shared_.non_finite.check(value);
    }
  }

 private:
  // As it is before the chunk. The four threads that share two rows each write one piece of one.
  ATTENTILE_DEVICE void publish_sum(int n, int slot) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float value = lane_index() % 4 < 2 ? sums_[i].values[0] : sums_[i].values[1];
      if constexpr (kOfU) {
        if (lane_index() % 2 == 0) shared_.numbers[slot].key_sum[i][published_row_] = value;
      } else {
        shared_.vectors[slot].key_sum[i].set(published_row_, lane_index() % 2, value);
      }
    }
    if (block_.traces() && sweep_.traces(block_.chunk(n))) {
      write_sum(sweep_.trace.sum, sweep_.trace_part(block_.chunk(n)));
    }
  }

  ATTENTILE_DEVICE void read_sum() {
    const HeadView& view = sweep_.start.sum;
    const float* const source = view.find<const float>(block_.head_id, block_.segment);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums_[i].read(source, view.layout.row, first_ + i * kSide, features_);
      for (float& value : sums_[i].values) value += block_.fresh_state();
    }
  }

  ATTENTILE_DEVICE void write_sum(const HeadView& view, int64_t part) const {
    float* const target = view.find<float>(block_.head_id, part);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums_[i].write(target, view.layout.row, first_ + i * kSide, features_);
    }
  }

  const Block& block_;
  const Sweep& sweep_;
  Shared& shared_;
  int first_;  // feature
  int features_;
  int tokens_;  // that the operand has in the segment
  int x_tokens_;
  int published_row_;
  SumPanel sums_[kCount] = {};
};

}  // namespace attentile::cuda::linear_kernels
