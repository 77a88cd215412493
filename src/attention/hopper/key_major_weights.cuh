// From S and dP to the rounded P and dS, for a warpgroup that has both in its registers.
#pragma once

#include <cstdint>

#include "attention/hopper/key_major_scores.cuh"

namespace attentile::cuda::hopper {

template <typename Element, typename Shared>
class KeyMajorWeights {
 public:
  static constexpr int kQueries = Shared::kQueries;

  Accumulator<kQueries> scores;
  Accumulator<kQueries> grad_scores;
  Fragments<Element, kQueries> rounded_weights;
  Fragments<Element, kQueries> rounded_grad_scores;

  // One of the QueryBlocks' arrays, at this thread's columns. The first entries are read at
  // once, so that they are there when the products are. There is no room for more.
  class Entries {
   public:
    using Field = float (QueryBlock::*)[QueryBlock::kQueries];

    ATTENTILE_DEVICE Entries(Field field, const QueryBlock* blocks)
        : field_(field), blocks_(blocks) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) held_[i] = entry(field, blocks, i / 2 * 8 + i % 2);
    }

    ATTENTILE_DEVICE float operator[](int column) const {
      const int i = column / 8 * 2 + column % 2;
      return i < kHeld ? held_[i] : entry(field_, blocks_, column);
    }

   private:
    static constexpr int kHeld = 8;
    Field field_;
    const QueryBlock* blocks_;
    float held_[kHeld];
  };

  // What the first exponentials need. A read that follows the products waits behind them.
  struct Ahead {
    Entries shifts;
    Range<int> plain;
    int flags;
  };

  ATTENTILE_DEVICE Ahead read_ahead(uint32_t step) {
    slot_ = shared_.query_ring.slot(step);
    const QueryBlock* const blocks = shared_.blocks[slot_];
    return {{&QueryBlock::shift, blocks}, Step::plain_keys(blocks), shared_.headers[slot_].flags};
  }

  ATTENTILE_DEVICE KeyMajorWeights(Shared& shared, const KeyMajorInputs& inputs, int group)
      : shared_(shared), inputs_(inputs), group_(group) {}

  // The products that give `scores` and then `grad_scores` have been started. The first
  // exponentials run under the second, and the rest of the arithmetic runs under the others.
  ATTENTILE_DEVICE void find(const Ahead& ahead, int item, int first_key, uint32_t step) {
    const Step tile{shared_.headers[slot_], shared_.blocks[slot_], item, first_key};
    const bool edge = tile.is_edge(ahead.plain, ahead.flags);
    scores.template finish<1>();
    const float gain = to_logits(tile, edge) * kLog2E;
    scores.for_each([&](float& score, int, int column) {
      if (column < kEarlyColumns) score = fast_exp2(fmaf(score, gain, ahead.shifts[column]));
    });
    const Entries deltas(&QueryBlock::delta, tile.blocks);

    // Each of these two branches also keeps ptxas from moving what it changes any later. That would
    // put the exponentials behind the wait, and the rounding where there are no registers for it.
    const bool blind = edge && tile.has_blind_queries();
    if (blind) [[unlikely]] {
      tile.zero_blind_rows(group_, shared_.queries[slot_]);
      tile.zero_blind_rows(group_, shared_.grad_out[shared_.grad_out_ring.slot(step)]);
      tile.zero_blind_columns(scores);
    }
    grad_scores.finish();
    if (caps()) {
      drops() ? differentiate<true, true>(tile, deltas, gain)
              : differentiate<true, false>(tile, deltas, gain);
    } else {
      drops() ? differentiate<false, true>(tile, deltas, gain)
              : differentiate<false, false>(tile, deltas, gain);
    }
    if (blind) [[unlikely]] {
      tile.zero_blind_columns(rounded_grad_scores);
      tile.zero_blind_columns(rounded_weights);
    }
  }

 private:
  static constexpr int kEarlyColumns = 32;
  using Step = KeyMajorScores<kQueries>;

  ATTENTILE_DEVICE const ScoreModifiers& modifiers() const { return inputs_.modifiers; }
  ATTENTILE_DEVICE bool caps() const { return Shared::kNonlinear && modifiers().softcap.present(); }
  ATTENTILE_DEVICE bool drops() const {
    return Shared::kNonlinear && inputs_.dropout_rows != nullptr;
  }
  ATTENTILE_DEVICE bool has_terms() const {
    return (Shared::kBiased && modifiers().bias.present()) ||
           (Shared::kModified && modifiers().alibi_slopes.present());
  }

  // Returns the factor that the scores still lack.
  ATTENTILE_DEVICE float to_logits(const Step& tile, bool edge) {
    float factor = modifiers().scale;
    if (caps()) {
      cap(tile);
      factor = modifiers().softcap.cap;
    }
    if (!edge && !has_terms()) return factor;
    scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, factor); });
    if constexpr (Shared::kModified) {
      expose_overflow(scores, modifiers());
      add_terms(tile);
    }
    if (edge) {
      const bool replaced = Shared::kRowsReplaceRanges && drops();
      tile.hide_keys(scores, inputs_.geometry,
                     replaced ? inputs_.blocks + tile.header.first_block : tile.blocks);
    }
    return 1;
  }

  // There are no registers to keep the cap's derivative in, so it goes into dP at once.
  ATTENTILE_DEVICE void cap(const Step& tile) {
    scores.for_each([&](float& score, int, int) {
      score = modifiers().softcap.quick_tangent(score, modifiers().scale);
    });
    scores.pin_all();
    drops() ? apply_derivative<true>(tile) : apply_derivative<false>(tile);
  }

  template <bool kDrops>
  ATTENTILE_DEVICE void apply_derivative(const Step& tile) {
    const Entries deltas(&QueryBlock::delta, tile.blocks);
    grad_scores.finish();
    for_each_score<kDrops>(tile, [&](float tangent, float& gradient, int column, bool kept) {
      gradient = centred<kDrops>(gradient, deltas[column], kept) * Softcap::derivative(tangent);
    });
  }

  ATTENTILE_DEVICE void add_terms(const Step& tile) {
    if constexpr (Shared::kBiased) {
      if (__any_sync(kWholeWarp, (tile.header.flags & kTileBiased) != 0)) {
        shared_.biases[shared_.bias_ring.wait(bias_step_)].template add_to<Element, true>(
            scores, group_ * kGroupRows, modifiers());
        scores.pin_all();
        __syncwarp();
        shared_.bias_ring.release(bias_step_++);
      }
    }
    apply_alibi<true>(scores, modifiers(), inputs_.geometry,
                      {tile.item, tile.header.head, tile.header.first_query, tile.first_key});
  }

  // Leaves the kept weights without dropout's gain, which dV gets at the end.
  template <bool kCapped, bool kDrops>
  ATTENTILE_DEVICE void differentiate(const Step& tile, const Entries& deltas, float gain) {
    for_each_score<kDrops>(tile, [&](float& weight, float& gradient, int column, bool kept) {
      if (column >= kEarlyColumns)
        weight = fast_exp2(fmaf(weight, gain, entry(&QueryBlock::shift, tile.blocks, column)));
      gradient = weight * (kCapped ? gradient : centred<kDrops>(gradient, deltas[column], kept));
      if (!kept) weight *= 0;
    });
    rounded_grad_scores.round_from(grad_scores);
    rounded_weights.round_from(scores);
  }

  // From dP to what a weight is multiplied by to give its logit's gradient.
  template <bool kDrops>
  ATTENTILE_DEVICE float centred(float gradient, float delta, bool kept) const {
    if (!kept) gradient *= 0;
    return kDrops ? fmaf(gradient, modifiers().dropout.gain, -delta) : gradient - delta;
  }

  // Calls visit(score, gradient, column, kept) for each of this thread's entries.
  template <bool kDrops, typename Visit>
  ATTENTILE_DEVICE void for_each_score(const Step& tile, Visit visit) {
    if constexpr (kDrops && Shared::kNonlinear) {
      const int key = tile.first_key + thread_row(0);
      const DropoutKey keys[kThreadRows] = {dropout_key(key), dropout_key(key + 8)};
      const DropoutPair* const pairs = shared_.dropout_rows(slot_) + thread_first_column() / 2;
      scores.for_each([&](float& score, int r, int column) {
        const DropoutPair pair = pairs[column / 2];
        visit(score, grad_scores.at(r, column), column,
              modifiers().dropout.keeps(pair.of[column % 2], keys[r]));
      });
    } else {
      scores.for_each([&](float& score, int r, int column) {
        visit(score, grad_scores.at(r, column), column, true);
      });
    }
  }

  Shared& shared_;
  const KeyMajorInputs& inputs_;
  const int group_;
  int slot_;
  uint32_t bias_step_ = 0;
};

}  // namespace attentile::cuda::hopper
