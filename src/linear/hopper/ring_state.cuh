// The ring sweep's warpgroup that holds the state and makes the result.
#pragma once

#include "linear/gpu/compact_trace.cuh"
#include "linear/gpu/held_state.cuh"
#include "linear/hopper/panel_product.cuh"
#include "linear/hopper/ring_shared.cuh"

namespace attentile::cuda::linear_kernels {

template <typename Block>
class RingStateGroup {
  static constexpr int kPanels = Block::kPanels;
  using Shared = RingShared<kPanels>;
  using Tiles = typename Shared::Tiles;
  using Numbers = typename Shared::Numbers;
  using Added = Accumulator<kPanels * kSide>;

 public:
  ATTENTILE_DEVICE RingStateGroup(const Block& block, Shared& shared)
      : block_(block), sweep_(block.sweep), shared_(shared), trace_(sweep_, block) {}

  ATTENTILE_DEVICE void run() {
    state_.read(block_);
    if (!sweep_.emits) {
      for (int n = 0; n < block_.chunks; ++n) absorb(n);
    } else if (!sweep_.absorbs) {
      for (int n = 0; n < block_.chunks; ++n) emit(n);
    } else if (block_.decays()) {
      for (int n = 0; n < block_.chunks; ++n) emit_and_absorb_decayed(n);
    } else {
      for (int n = 0; n < block_.chunks; ++n) emit_and_absorb(n);
    }
    state_.write(block_, sweep_.end.matrix, block_.segment);
    if (!sweep_.end.present() && !sweep_.trace.present()) return;
    // What is not finite never leaves the state, so one look at the end finds it.
    for (const Square& panel : state_.panels) shared_.non_finite.check(panel);
  }

 private:
  ATTENTILE_DEVICE void absorb(int n) {
    if (traces(n)) {
      SplitFragments<1> rounded[kPanels];
      round_state(rounded);
      trace_.store(sweep_.trace_part(block_.chunk(n)), rounded);
    }
    shared_.scored.wait(n);
    const float factor = fading(n);
    Added added;
    start_absorbing<0>(added, n);
    added.finish();
    fade_and_add(added, factor);
    release(n);
  }

  ATTENTILE_DEVICE void emit(int n) {
    Square result;
    start_from_state(result, n, false);
    result.finish();
    hand_over(result, n);
    release(n);
  }

  // Each product runs while the registers of the one before are worked on. The result's rounding
  // hides the bias of summing it in the tensor cores, but the state is summed outside them.
  ATTENTILE_DEVICE void emit_and_absorb(int n) {
    Square result;
    Added added;
    start_from_state(result, n, false);
    start_from_scores(result, n);
    start_absorbing<1>(added, n);
    result.template finish<1>();
    hand_over(result, n);
    added.finish();
    release(n);
    fade_and_add(added, 1);
  }

  ATTENTILE_DEVICE void emit_and_absorb_decayed(int n) {
    Square result;
    Added added;
    start_from_state(result, n, traces(n));
    const float factor = fading(n);
    start_absorbing<0>(added, n);
    result.pin_all();
    scale_columns(result, numbers(n).weights.from_state);
    start_from_scores(result, n);
    added.template finish<1>();
    fade_and_add(added, factor);
    result.finish();
    hand_over(result, n);
    release(n);
  }

  ATTENTILE_DEVICE Tiles& tiles(int n) const { return shared_.tiles[shared_.chunks.slot(n)]; }
  ATTENTILE_DEVICE Numbers& numbers(int n) const { return shared_.numbers[shared_.chunks.slot(n)]; }

  // Only a sweep with a decay does.
  ATTENTILE_DEVICE bool traces(int n) const {
    return block_.traces() && trace_.present() && sweep_.traces(block_.chunk(n), n == 0);
  }

  ATTENTILE_DEVICE void round_state(SplitFragments<1> (&rounded)[kPanels]) const {
#pragma unroll
    for (int i = 0; i < kPanels; ++i) rounded[i].split(state_.panels[i]);
  }

  ATTENTILE_DEVICE void start_from_state(Square& result, int n, bool traced) {
    if constexpr (Block::kKeySized) {
      shared_.scored.wait(n);
      set_to_extra(result, n);
    }
    SplitFragments<1> rounded[kPanels];
    round_state(rounded);
    if (traced) trace_.store(sweep_.trace_part(block_.chunk(n)), rounded);
    if constexpr (!Block::kKeySized) shared_.scored.wait(n);
    start_panel_product(result, Block::kKeySized ? Into::add : Into::overwrite, rounded,
                        &tiles(n).x(0));
  }

  // What the normaliser's feature gives. It has no branch, so that its loads overlap other work.
  ATTENTILE_DEVICE void set_to_extra(Square& result, int n) const {
    const float* const stored = numbers(n).key_sum[0] + row_;
    const float sums[] = {block_.has_extra() ? stored[0] : 0, block_.has_extra() ? stored[8] : 0};
    const float* const extras = numbers(n).weights.x_extra;
    result.for_each(
        [&](float& value, int r, int token) { value = sums[r] * column_entry(extras, token); });
  }

  ATTENTILE_DEVICE void start_from_scores(Square& result, int n) const {
    start_product<BFloat16>(result, Into::add, tiles(n).u().pieces[0].over_rows(),
                            shared_.scores[shared_.scored.slot(n)].pieces[0].over_columns());
  }

  // It needs the registers of the rounded state, so it waits for all but the latest products.
  template <int kStillRunning>
  ATTENTILE_DEVICE void start_absorbing(Added& added, int n) const {
    SplitFragments<1> u;
    u.load_transposed(tiles(n).u());
    if (block_.weighs_u()) u.scale_columns(numbers(n).weights.to_state);
    wgmma_wait<kStillRunning>();
    // The other panels of y follow the first in memory.
    start_product<BFloat16>(added, Into::overwrite, u.pieces[0],
                            tiles(n).y(0).pieces[0].over_rows());
  }

  static ATTENTILE_DEVICE void scale_columns(Square& square, const float* factors) {
    square.for_each([&](float& value, int, int token) { value *= column_entry(factors, token); });
  }

  // The rounding error of one factor, even over the longest segment, is far below bfloat16's.
  ATTENTILE_DEVICE float fading(int n) const {
    const Fading& parts = numbers(n).weights.fading;
    return Block::kGeneral ? parts.keep + parts.loss : 1;
  }

  ATTENTILE_DEVICE void fade_and_add(const Added& added, float factor) {
#pragma unroll
    for (int i = 0; i < Added::kValues; ++i) {
      float& value = state_.panels[i / Square::kValues].values[i % Square::kValues];
      value = fmaf(value, factor, added.values[i]);
    }
  }

  ATTENTILE_DEVICE void hand_over(Square& transposed, int n) {
    if (Block::kKeySized ? block_.has_x_factors() : block_.normalizes()) {
      // The check hides the time that the factors take to load, since its store comes after them.
      const Square unscaled = transposed;
      scale_columns(transposed,
                    Block::kKeySized ? numbers(n).weights.x_factor : numbers(n).result_factor);
      shared_.non_finite.check(unscaled);
    } else {
      shared_.non_finite.check(transposed);
      if (!Block::kKeySized && block_.has_x_factors()) {
        transposed.for_each(
            [&](float& value, int, int) { value *= static_cast<float>(sweep_.scale); });
      }
    }
    RingResult& result = shared_.results[shared_.finished.acquire(n)];
    if (block_.rounds_first()) {
      SplitFragments<1> rounded;
      rounded.split(transposed);
      rounded.store_transposed(result.rounded);
    } else {
      store_transposed(transposed, row_, result.wide);
    }
    shared_.finished.publish(n);
  }

  ATTENTILE_DEVICE void release(int n) {
    release_after_loads(shared_.chunks, n);
    shared_.scored.release(n);
  }

  const Block& block_;
  const Sweep& sweep_;
  Shared& shared_;
  CompactState<kPanels> trace_;
  HeldState<Block> state_;
  int row_ = thread_row(0);
};

}  // namespace attentile::cuda::linear_kernels
