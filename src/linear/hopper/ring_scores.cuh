// The ring sweep's warpgroup that makes a chunk's scores and the factors of its rows.
#pragma once

#include "linear/gpu/scores.cuh"
#include "linear/hopper/panel_product.cuh"
#include "linear/hopper/ring_shared.cuh"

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
  using Panels = SplitFragments<1>[kPanels];

 public:
  ATTENTILE_DEVICE RingScoringGroup(const Block& block, Shared& shared)
      : block_(block),
        sweep_(block.sweep),
        shared_(shared),
        mask_(sweep_.reversed()),
        divided_row_(thread_row(lane_index() % 2)) {}

  ATTENTILE_DEVICE void run() {
    if (sweep_.emits && sweep_.absorbs) {
      for (int n = 0; n < block_.chunks; ++n) score(n);
    } else {
      for (int n = 0; n < block_.chunks; ++n) pass_on(n);
    }
  }

 private:
  ATTENTILE_DEVICE void score(int n) {
    const int slot = await(n);
    Panels x;
    load(x, slot);
    float totals[kThreadRows] = {};
    if (block_.normalizes()) add_earlier_keys(x, slot, totals);
    fence_shared_writes();  // for the groups that wrote the tiles
    Square scores;
    start_panel_product(scores, Into::overwrite, x, &shared_.tiles[slot].y(0));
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
  ATTENTILE_DEVICE void pass_on(int n) {
    const int slot = await(n);
    if (block_.normalizes() && sweep_.emits) {
      Panels x;
      load(x, slot);
      float totals[kThreadRows] = {};
      add_earlier_keys(x, slot, totals);
      normalize_rows(totals, slot);
    }
    shared_.scored.acquire(n);
    publish(n);
  }

  // Returns the chunk's slot. The key groups wait for the copies before they publish.
  ATTENTILE_DEVICE int await(int n) {
    return block_.prepares() ? shared_.chunks.wait(n) : shared_.await_copies(n);
  }

  ATTENTILE_DEVICE void load(Panels& x, int slot) const {
#pragma unroll
    for (int i = 0; i < kPanels; ++i) x[i].load(shared_.tiles[slot].x(i));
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
  int divided_row_;
};

}  // namespace attentile::cuda::linear_kernels
