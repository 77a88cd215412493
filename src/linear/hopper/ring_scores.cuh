// The ring sweep's warpgroup that makes a chunk's scores and the factors of its rows. It first maps
// its share of x, or else takes u.
#pragma once

#include "linear/gpu/scores.cuh"
#include "linear/hopper/panel_product.cuh"
#include "linear/hopper/ring_keys.cuh"

namespace attentile::cuda::linear_kernels {

// Hides the rounded scores of the tokens that time has not reached, with one instruction a pair.
class ScoreMask {
 public:
  ATTENTILE_DEVICE explicit ScoreMask(bool reversed) {
    const int diagonal = thread_row(0) - thread_first_column();
#pragma unroll
    for (int i = 0; i < SplitFragments<1>::kWords; ++i) {
      const int after = (i / 2 - i % 2) * 8 - diagonal;  // the pair's first column, from its row
      const uint32_t earlier = after < 0 ? ~0U : after == 0 ? 0xffffU : 0;
      const uint32_t later = after >= 0 ? ~0U : after == -1 ? 0xffff0000U : 0;
      words_[i] = reversed ? later : earlier;
    }
  }

  ATTENTILE_DEVICE void apply(SplitFragments<1>& scores) const {
#pragma unroll
    for (int i = 0; i < SplitFragments<1>::kWords; ++i) scores.pieces[0].words[i] &= words_[i];
  }

 private:
  uint32_t words_[SplitFragments<1>::kWords];
};

template <typename Block>
class RingScoringGroup {
  static constexpr int kPanels = Block::kPanels;
  using Shared = RingShared<kPanels>;
  using Keys = RingKeys<Block>;
  using Panels = SplitFragments<1>[kPanels];

 public:
  ATTENTILE_DEVICE RingScoringGroup(const Block& block, Shared& shared)
      : block_(block),
        sweep_(block.sweep),
        shared_(shared),
        mask_(sweep_.reversed()),
        tokens_(block.tokens_before(block.x_end)),
        divided_row_(thread_row(lane_index() % 2)),
        keys_have_work_(Keys::has_work(block)) {}

  ATTENTILE_DEVICE void run() {
    if constexpr (Block::kKeySized) {
      Keys keys(block_, shared_);
      take_all([&](int n, int slot) {
        if (keys_have_work_) keys.take(n, slot);
      });
      keys.finish();
    } else {
      take_all([&](int n, int) {
        if (keys_have_work_) shared_.chunks.wait(n);
      });
    }
  }

 private:
  // After ready_keys(n, slot), whatever RingKeys writes of the chunk is there.
  template <typename ReadyKeys>
  ATTENTILE_DEVICE void take_all(ReadyKeys ready_keys) {
    if (sweep_.emits && sweep_.absorbs) {
      for (int n = 0; n < block_.chunks; ++n) score(n, ready_keys);
    } else {
      for (int n = 0; n < block_.chunks; ++n) pass_on(n, ready_keys);
    }
  }

  template <typename ReadyKeys>
  ATTENTILE_DEVICE void score(int n, ReadyKeys ready_keys) {
    const int slot = shared_.await_copies(n);
    auto& tiles = shared_.tiles[slot];
    constexpr int kLast = kPanels - 1;
    Panels x;
    if (maps_x()) x[kLast] = map_x(n, slot, kLast);
    ready_keys(n, slot);
    if (!maps_x()) x[kLast].load(tiles.x(kLast));
    static_assert(Block::kKeySized || Keys::kXPanels == kLast);
    if constexpr (kLast > 0) x[0].load(tiles.x(0));
    float totals[kThreadRows] = {};
    if (block_.normalizes()) add_earlier_keys(x, slot, totals);
    fence_shared_writes();  // for the groups that wrote y
    Square scores;
    start_panel_product(scores, Into::overwrite, x, &tiles.y(0));
    SplitPanel<1>& stored = shared_.scores[shared_.scored.acquire(n)];
    scores.finish();
    weigh_scores(block_, scores, shared_.numbers[slot].weights);
    SplitFragments<1> rounded;
    rounded.split(scores);
    mask_.apply(rounded);
    rounded.pieces[0].store(stored.pieces[0], 0);
    if (block_.normalizes()) {
      add_row_sums(rounded, totals);
      normalize_rows(totals, slot);
    }
    publish(n);
  }

  // For a sweep without scores.
  template <typename ReadyKeys>
  ATTENTILE_DEVICE void pass_on(int n, ReadyKeys ready_keys) {
    const int slot = shared_.await_copies(n);
    if (maps_x() && sweep_.emits) {
#pragma unroll 1
      for (int i = 0; i < kPanels; ++i) map_x(n, slot, i);
      __syncwarp();
    }
    ready_keys(n, slot);
    if (block_.normalizes() && sweep_.emits) {
      Panels x;
#pragma unroll
      for (int i = 0; i < kPanels; ++i) x[i].load(shared_.tiles[slot].x(i));
      float totals[kThreadRows] = {};
      add_earlier_keys(x, slot, totals);
      normalize_rows(totals, slot);
    }
    shared_.scored.acquire(n);
    publish(n);
  }

  ATTENTILE_DEVICE bool maps_x() const { return !Block::kKeySized && block_.maps(); }

  ATTENTILE_DEVICE SplitFragments<1> map_x(int n, int slot, int panel) const {
    const int columns = static_cast<int>(sweep_.x_columns) - block_.first_x - panel * kSide;
    return map_panel(shared_.tiles[slot].panels[panel], block_.has_elu(),
                     {tokens_ - block_.first_row(n), columns});
  }

  ATTENTILE_DEVICE void publish(int n) {
    fence_shared_writes();
    shared_.scored.publish(n);
  }

  ATTENTILE_DEVICE void add_earlier_keys(const Panels& x, int slot,
                                         float (&totals)[kThreadRows]) const {
    const float* const decays = shared_.numbers[slot].weights.from_state + (divided_row_ & ~8);
    const float of_rows[] = {decays[0], decays[8]};
#pragma unroll
    for (int i = 0; i < kPanels; ++i)
      shared_.vectors[slot].key_sum[i].load().add_product(x[i], totals);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) totals[r] *= of_rows[r];
  }

  // Of the four threads that share two rows, two divide for one row each.
  ATTENTILE_DEVICE void normalize_rows(const float (&totals)[kThreadRows], int slot) const {
    const NormalizedRow row(sweep_, static_cast<float>(sweep_.scale),
                            lane_index() % 2 == 0 ? totals[0] : totals[1], shared_.non_finite);
    if (lane_index() % 4 >= kThreadRows) return;
    shared_.numbers[slot].result_factor[divided_row_] = row.factor;
    shared_.denominators[slot][divided_row_] = row.denominator;
  }

  const Block& block_;
  const Sweep& sweep_;
  Shared& shared_;
  ScoreMask mask_;
  int tokens_;  // that x has in the segment
  int divided_row_;
  bool keys_have_work_;
};

}  // namespace attentile::cuda::linear_kernels
