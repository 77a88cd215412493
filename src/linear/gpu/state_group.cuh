// The warpgroup that holds a synchronous sweep's state and writes its result.
#pragma once

#include <cstdint>

#include "linear/gpu/held_state.cuh"
#include "linear/gpu/result_writer.cuh"

namespace attentile::cuda::linear_kernels {

// `Shared` is the block's shared memory, and says when each part of it may be touched:
//
//   await_tiles(), await_scores()   before a chunk's tiles and numbers, and before its scores
//   kLatePanels, release_y()        how many panels of y it holds until after await_scores()
template <typename Products, typename Element, typename Block, typename Shared>
class StateGroup {
  static constexpr int kPieces = pieces_of(kTypeOf<Element>);
  static constexpr int kPanels = Block::kPanels;
  static constexpr int kEarlyPanels = kPanels - Shared::kLatePanels;
  using Tiles = ChunkTiles<kPieces, kPanels>;

 public:
  ATTENTILE_DEVICE StateGroup(const Block& block, Shared& shared)
      : block_(block), sweep_(block.sweep), shared_(shared), writer_(block, shared.place) {}

  ATTENTILE_DEVICE void run() {
    read_state();
    for (int n = 0;; ++n) {
      const int first = block_.first_row(n);
      const bool ended = n == block_.chunks;
      if (ended || (Block::kGeneral && sweep_.trace.matrix.present())) {
        write_state(ended ? sweep_.end : sweep_.trace, ended ? block_.segment : block_.chunk(n));
      }
      if (ended) break;

      const Tiles& tiles = shared_.await_tiles();
      writer_.prefetch(first);
      take(first, tiles);
    }
    if (!sweep_.end.present() && !sweep_.trace.present()) return;
    // What is not finite never leaves the state, so one look at the end finds it.
    for (const Square& panel : state_.panels) shared_.non_finite.check(panel);
    for (const float value : sum_.values) shared_.non_finite.check(value);
  }

 private:
  ATTENTILE_DEVICE void take(int first, const Tiles& tiles) {
    const ChunkNumbers<kPanels>& numbers = shared_.numbers;
    const ChunkWeights& weights = numbers.weights;
    // Whatever a branch leaves undefined would keep its registers all through the loop.
    Square result = sweep_.emits ? from_state(tiles, weights) : Square{};
    SplitFragments<kPieces> u;
    u.load_transposed(tiles.u());
    if (sweep_.absorbs) {
      weigh(u, weights);
      absorb<0, kEarlyPanels>(u, tiles, weights);
    }
    if (Block::kGeneral) u.load_transposed(tiles.u());  // without the weights

    shared_.await_scores();
    if constexpr (Shared::kLatePanels > 0) {
      if (sweep_.absorbs) absorb<kEarlyPanels, kPanels>(u, tiles, weights);
      shared_.release_y();
    }
    if (!sweep_.emits) return;
    if (sweep_.absorbs) {
      add(result, Products::template multiply<Over::columns>(u, shared_.published_scores()));
    }
    shared_.non_finite.check(result);
    state_group_sync();  // the result takes the place of the scores, or of the result before
    writer_.write(result, first, numbers.result_factor, shared_.result);
  }

  ATTENTILE_DEVICE void weigh(SplitFragments<kPieces>& u, const ChunkWeights& weights) {
    if (block_.has_extra()) sum_.absorb(u, weights);
    if (block_.weighs_u()) u.scale_columns(weights.to_state);
  }

  ATTENTILE_DEVICE Square from_state(const Tiles& tiles, const ChunkWeights& weights) {
    Square result;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      // Never true, but it keeps the compiler from splitting both panels at once, which spills.
      if (kPieces == 3 && panel > 0 && sweep_.x_columns <= kSide) break;
      SplitFragments<kPieces> state;
      state.split(state_.panels[panel]);
      const Square part = Products::template multiply<Over::columns>(state, tiles.x(panel));
      panel == 0 ? void(result = part) : add(result, part);
    }
    weigh_from_state(result, weights);
    return result;
  }

  ATTENTILE_DEVICE void weigh_from_state(Square& result, const ChunkWeights& weights) const {
    if (block_.has_extra()) {
      result.for_each([&](float& value, int r, int token) {
        value = fmaf(sum_.values[r], column_entry(weights.x_extra, token), value);
      });
    }
    if (block_.decays()) {
      result.for_each(
          [&](float& value, int, int token) { value *= column_entry(weights.from_state, token); });
    }
  }

  template <int kFirst, int kEnd>
  ATTENTILE_DEVICE void absorb(SplitFragments<kPieces>& u, const Tiles& tiles,
                               const ChunkWeights& weights) {
#pragma unroll
    for (int panel = kFirst; panel < kEnd; ++panel) {
      const Square added = Products::template multiply<Over::rows>(u, tiles.y(panel));
      fade_and_add(state_.panels[panel], added.values, weights);
    }
  }

  ATTENTILE_DEVICE void fade_and_add(Square& state, const float* added,
                                     const ChunkWeights& weights) const {
    // Behind several products, a branch would cost more in registers than it saves in time.
    if ((kPieces > 1 && Block::kGeneral) || block_.decays()) {
      const Fading fading = weights.fading;
#pragma unroll
      for (int i = 0; i < Square::kValues; ++i)
        state.values[i] = fading.apply(state.values[i], added[i]);
    } else {
#pragma unroll
      for (int i = 0; i < Square::kValues; ++i) state.values[i] += added[i];
    }
  }

  ATTENTILE_DEVICE void read_state() {
    state_.read(block_);
    if (block_.has_extra()) {
      const HeadView& view = sweep_.start.sum;
      sum_.read(view.template find<const float>(block_.head_id, block_.segment), view.layout.row,
                block_.first_u, sweep_.u_columns);
    }
  }

  ATTENTILE_DEVICE void write_state(const StateView& state, int64_t part) {
    state_.write(block_, state.matrix, part);
    if (block_.has_extra()) {
      sum_.write(state.sum.template find<float>(block_.head_id, part), state.sum.layout.row,
                 block_.first_u, sweep_.u_columns);
    }
  }

  const Block& block_;
  const Sweep& sweep_;
  Shared& shared_;
  ResultWriter<Element, Block> writer_;
  HeldState<Block> state_;
  SumPanel sum_ = {};
};

}  // namespace attentile::cuda::linear_kernels
