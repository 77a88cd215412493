// The backward kernel's tiles of queries: their way into shared memory, and what each row needs.
#pragma once

#include <cstdint>

#include "attention/gpu/saved_row.cuh"
#include "attention/hopper/short/operands.cuh"
#include "base/cuda/ptx/mma.cuh"

namespace attentile::cuda::hopper::short_rows {

struct BackwardInputs : Inputs {
  VectorRows out, grad_out;
  NarrowView<const float> row_stats, grad_lse;
  SavedRows saved;
};

enum QuerySide { kQueries, kGradOuts };

ATTENTILE_DEVICE ShortQueryRows& query_rows(const Inputs& inputs) {
  return in_shared<ShortQueryRows>(inputs.plan.shared.rows);
}

// `index` counts a block's tiles. There are two stages.
template <int kFeatures>
ATTENTILE_DEVICE Pairs<kFeatures> query_tile(const Inputs& inputs, unsigned index) {
  return Pairs<kFeatures>{inputs.plan.shared.queries}[index % 2];
}

// One warpgroup runs it. Each warp reads only what it copied, so none waits for another.
template <typename Element, int kFeatures, ShortTier kTier>
struct QueryStream {
  const BackwardInputs& inputs;
  const Sequence& sequence;
  int warp;

  // Closes a group of copies, even if there is no tile.
  ATTENTILE_DEVICE void request(const TileCursor& tile, unsigned index) const {
    if (!tile.done()) {
      const Slab slab = tile.slab(warp, sequence);
      const RowSpan span = sequence.query_rows(slab.head, slab.first_query);
      operand(index, kQueries).load(inputs.q, span, {0, span.count});
      operand(index, kGradOuts).load(inputs.grad_out, span, {0, span.count});
      outputs(index).load(inputs.out, span, {0, span.count});
      // The two halves of the warp take a row's two statistics.
      const int row = own_row();
      const int column = fresh_thread_index() / 16 % 2;
      auto& arriving = query_rows(inputs).arriving[index % 2];
      if (row < span.count) {
        copy_word(shared_address(&arriving[column][row]), inputs.row_stats.at(span, row, column));
        if (inputs.grad_lse.present() && column == 0) {
          copy_word(shared_address(&arriving[2][row]), inputs.grad_lse.at(span, row));
        }
      }
    }
    commit_copies();
  }

  // Fills in query_rows() once the tile has arrived. The first one asks for the second, because it
  // has a place of its own for its outputs.
  ATTENTILE_DEVICE void receive(const TileCursor& tile, const Slab& slab, unsigned index) const {
    const int row = own_row();
    const int query = slab.first_query + row;
    Range<int> keys = inputs.keys_of<kTier>(sequence, slab.head, query);
    const bool needs_mask_bits = inputs.needs_mask_bits<kTier>(sequence, slab.head, query);
    commit_copies();
    if (index == 0) {
      request(tile.next(), 1);
      wait_for_copies<1>();
    } else {
      wait_for_copies();
    }
    __syncwarp();
    ShortQueryRows& all = query_rows(inputs);
    const auto& arriving = all.arriving[index % 2];
    const float dot = row_dot(index);
    if (arriving[1][row] == -kInfinity) keys = {};
    ShortQueryRows::Row own{};
    if (!keys.empty()) {
      const Exponent exponent =
          inputs.saved.exponent(inputs.modifiers, sequence.item, slab.head, query, keys,
                                arriving[0][row], arriving[1][row]);
      own = {exponent.reference, exponent.shift,
             dot - (inputs.grad_lse.present() ? arriving[2][row] : 0),
             static_cast<int16_t>(keys.begin), static_cast<int16_t>(keys.end)};
    }
    all.rows[row] = own;
    if constexpr (kTier >= masked) all.needs_mask_bits[warp] = needs_mask_bits;
    const auto below = [](unsigned key) { return (1U << key / kShortStep) - 1; };
    all.live_steps[warp] =
        __reduce_or_sync(kWholeWarp, below(keys.end + kShortStep - 1) & ~below(keys.begin));

    // A query that sees no key may be padding that holds NaN, which a weight of 0 would let
    // through.
    const unsigned blind = __ballot_sync(kWholeWarp, keys.empty() && query < sequence.queries);
    if (blind == 0) return;
    operand(index, kQueries).zero(blind);
    operand(index, kGradOuts).zero(blind);
  }

 private:
  static ATTENTILE_DEVICE int own_row() {
    const unsigned thread = fresh_thread_index() % kGroupThreads;
    return thread / kWarpThreads * 16 + thread % 16;
  }

  ATTENTILE_DEVICE WarpRows<kFeatures> operand(unsigned index, QuerySide side) const {
    return {query_tile<kFeatures>(inputs, index), side};
  }

  // They are read only once, so one stage serves. The first tile's lie where the scores will.
  ATTENTILE_DEVICE WarpRows<kFeatures> outputs(unsigned index) const {
    return {{index == 0 ? inputs.plan.shared.scores : inputs.plan.shared.outputs}, 0};
  }

  // out . grad_out of own_row(), as the diagonal of a product: that takes the fewest instructions.
  ATTENTILE_DEVICE float row_dot(unsigned index) const {
    const WarpRows<kFeatures> gradients = operand(index, kGradOuts);
    const WarpRows<kFeatures> outs = outputs(index);
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < kFeatures / 16; ++step) {
      uint32_t left[4];
      uint32_t right[4];
      load_matrices(left, gradients.matrices(step));
      load_matrices(right, outs.matrices(step));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t columns[] = {right[half], right[half + 2]};
        multiply_add<Element>(sums[half], left, columns);
      }
    }
    // Entry i of a half's diagonal lies in lane 4 i + i / 2.
    const unsigned lane = fresh_thread_index() % kWarpThreads;
    const bool odd = lane / 4 % 2 != 0;
    const int holder = lane % 8 * 4 + lane % 8 / 2;
    const float upper = __shfl_sync(kWholeWarp, odd ? sums[0][1] : sums[0][0], holder);
    const float lower = __shfl_sync(kWholeWarp, odd ? sums[1][3] : sums[1][2], holder);
    return lane % 16 < 8 ? upper : lower;
  }
};

}  // namespace attentile::cuda::hopper::short_rows
