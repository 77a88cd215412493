// The warpgroup that holds a sweep's state and writes its result.
#pragma once

#include <cstdint>

#include "linear/gpu/result_writer.cuh"

namespace attentile::cuda::linear_kernels {

// `Shared` is the block's shared memory, and says when each part of it may be touched:
//
//   await_tiles(n), await_scores()   before the n-th chunk's tiles and numbers, and its scores
//   kLatePanels, release_y()         how many panels of y it holds until after await_scores()
//   kScoresComeFirst                 whether the scores are ready with the tiles, of one piece
//   release(n)                       after the last use of the chunk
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
        write_state(ended ? sweep_.end : sweep_.trace,
                    ended ? block_.segment : (block_.begin + first) / kSide);
      }
      if (ended) break;

      const Tiles& tiles = shared_.await_tiles(n);
      writer_.prefetch(first);
      if constexpr (Shared::kScoresComeFirst) {
        sweep_.emits&& sweep_.absorbs ? take_overlapped(n, first, tiles) : take(n, first, tiles);
      } else {
        take(n, first, tiles);
      }
      shared_.release(n);
    }
    if (!sweep_.end.present() && !sweep_.trace.present()) return;
    // What is not finite never leaves the state, so one look at the end finds it.
    for (const Square& panel : state_) shared_.non_finite.check(panel);
    for (const float value : sum_.values) shared_.non_finite.check(value);
  }

 private:
  ATTENTILE_DEVICE void take(int n, int first, const Tiles& tiles) {
    const ChunkNumbers<kPanels>& numbers = shared_.numbers_of(n);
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
      add(result, Products::template multiply<Over::columns>(u, shared_.scores_of(n)));
    }
    shared_.non_finite.check(result);
    write(result, n, first, numbers.result_factor);
  }

  // Three groups of products run while the registers of the one before are worked on. With one
  // piece, the result's rounding hides the bias of summing it in the tensor cores.
  ATTENTILE_DEVICE void take_overlapped(int n, int first, const Tiles& tiles) {
    const ChunkNumbers<kPanels>& numbers = shared_.numbers_of(n);
    const ChunkWeights& weights = numbers.weights;
    Square result;
    SplitFragments<1> state[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) state[panel].split(state_[panel]);
    Products::start_from_state(result, state, tiles);
    SplitFragments<1> u;
    u.load_transposed(tiles.u());
    if constexpr (Block::kGeneral) {
      result.finish();
      weigh_from_state(result, weights);
      weigh(u, weights);
    }
    start_product<Element>(result, Into::add, tiles.u().pieces[0].over_rows(),
                           shared_.scores_of(n).pieces[0].over_columns());
    Accumulator<kPanels * kSide> added;
    // The other panels of y follow the first in memory.
    start_product<Element>(added, Into::overwrite, u.pieces[0], tiles.y(0).pieces[0].over_rows());
    result.template finish<1>();
    shared_.non_finite.check(result);
    const bool rounds = writer_.may_round_first();
    if (rounds)
      writer_.round_and_write(result, first, numbers.result_factor, shared_.rounded[n % 2]);
    added.finish();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      fade_and_add(state_[panel], added.values + panel * Square::kValues, weights);
    }
    if (!rounds) write(result, n, first, numbers.result_factor);
  }

  ATTENTILE_DEVICE void write(Square& result, int n, int first, const float* factors) {
    if constexpr (Shared::kScoresComeFirst) {
      if (writer_.may_round_first()) {
        return writer_.round_and_write(result, first, factors, shared_.rounded[n % 2]);
      }
    }
    state_group_sync();  // the result takes the place of the scores, or of the result before
    writer_.write(result, first, factors, shared_.result);
  }

  ATTENTILE_DEVICE void weigh(SplitFragments<kPieces>& u, const ChunkWeights& weights) {
    if (block_.has_extra()) sum_.absorb(u, weights);
    if (weighted()) u.scale_columns(weights.to_state);
  }

  ATTENTILE_DEVICE bool weighted() const { return block_.decays() || block_.has_y_factors(); }

  ATTENTILE_DEVICE Square from_state(const Tiles& tiles, const ChunkWeights& weights) {
    Square result;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      // Never true, but it keeps the compiler from splitting both panels at once, which spills.
      if (kPieces == 3 && panel > 0 && sweep_.x_columns <= kSide) break;
      SplitFragments<kPieces> state;
      state.split(state_[panel]);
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
      fade_and_add(state_[panel], added.values, weights);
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

  // Calls visit(value, address) for each of this thread's elements that the matrix has.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_element(const HeadView& matrix, int64_t part, Visit visit) {
    const int first_x = unhoisted(block_.first_x + thread_first_column());
    const int first_u = block_.first_u + thread_row(0);
    const StateBlock<float> stored(sweep_, matrix, block_.head_id, part, first_x, first_u);
    if (stored.data == nullptr) return;
    const int64_t step = unhoisted(stored.x_stride);
    const int x_count = static_cast<int>(sweep_.x_columns) - first_x;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int count = first_u + 8 * r < sweep_.u_columns ? x_count : 0;
      float* address = stored.data + 8 * r * stored.u_stride;
#pragma unroll
      for (int x = 0; x < kPanels * kSide; x += 8, address += 8 * step) {
        float* const pair = state_[x / kSide].values + x % kSide / 2 + 2 * r;
        if (x < count) visit(pair[0], address);
        if (x + 1 < count) visit(pair[1], address + step);
      }
    }
  }

  ATTENTILE_DEVICE void read_state() {
    for (Square& panel : state_) {
      panel.for_each([&](float& value, int, int) { value = block_.fresh_state(); });
    }
    if (!block_.visible.spoiled) {
      for_each_element(sweep_.start.matrix, block_.segment,
                       [](float& value, const float* address) { value = *address; });
    }
    if (block_.has_extra()) {
      const HeadView& view = sweep_.start.sum;
      sum_.read(view.template find<const float>(block_.head_id, block_.segment), view.layout.row,
                block_.first_u, sweep_.u_columns);
    }
  }

  ATTENTILE_DEVICE void write_state(const StateView& state, int64_t part) {
    for_each_element(state.matrix, part, [](float value, float* address) { *address = value; });
    if (block_.has_extra()) {
      sum_.write(state.sum.template find<float>(block_.head_id, part), state.sum.layout.row,
                 block_.first_u, sweep_.u_columns);
    }
  }

  const Block& block_;
  const Sweep& sweep_;
  Shared& shared_;
  ResultWriter<Element, Block> writer_;
  Square state_[kPanels];
  SumPanel sum_ = {};
};

}  // namespace attentile::cuda::linear_kernels
