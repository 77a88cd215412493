// What happens to one warp's scores between the products, in every kernel and either way round.
#pragma once

#include "attention/gpu/modifiers.cuh"
#include "attention/gpu/score_matrix.cuh"
#include "attention/portable/query_facts.cuh"

namespace attentile::cuda::portable {

// Where a block's tile of scores lies.
struct TilePlace {
  int item;
  int head;
  int first_query;
  int first_key;
  int flags;  // TileFlags
};

// Rows are queries and columns keys, or the reverse if kTransposed. A warp's queries lie within one
// QueryFacts.
template <typename Element, typename Grid, typename Facts, bool kTransposed = false>
class ScoreTile {
 public:
  using Scores = MatrixOf<Grid>;

  // `facts` start with those of the tile's first query.
  ATTENTILE_DEVICE ScoreTile(const Inputs& inputs, const Facts* facts, const TilePlace& place)
      : inputs_(inputs),
        modifiers_(inputs.modifiers),
        facts_(facts[query_in_tile() / kFactQueries]),
        item_(opaque(place.item)),
        head_(opaque(place.head)),
        first_query_(opaque(place.first_query) + query_in_tile()),
        first_key_(opaque(place.first_key) +
                   (kTransposed ? Grid::first_row() : Grid::first_column())),
        flags_(place.flags) {}

  // Asked of all the warps that multiply together.
  ATTENTILE_DEVICE bool sees_any() const {
    constexpr int kAsked = kUsesWgmma ? kFactQueries : kQueries;
    return any_query<kAsked>([&](Range<int> keys) {
      return !keys.intersect({first_key_, first_key_ + kKeys}).empty();
    });
  }

  ATTENTILE_DEVICE ScoreMatrix<Element, Grid, kTransposed> part_of(const Numbers& numbers) const {
    return {numbers,
            item_,
            head_,
            {first_query_, inputs_.geometry.queries},
            {first_key_, inputs_.geometry.keys}};
  }

  // Sets the scores of hidden keys to -inf, whatever they were.
  ATTENTILE_DEVICE void hide(Scores& scores) const {
    if (any_query([&](Range<int> keys) { return !keys.covers(first_key_, kKeys); })) [[unlikely]] {
      scores.for_each([&](float& score, int slab, int r, int column) {
        const int key = first_key_ + key_offset(slab, r, column);
        const bool visible = (key >= entry(facts_.key_begin, slab, r, column)) &
                             (key < entry(facts_.key_end, slab, r, column));
        score = visible ? score : -kInfinity;
      });
    }
    if ((flags_ & kTileMasked) != 0) [[unlikely]]
      apply_mask(scores);
  }

  // Turns products into logits. on_slope(slab, r, column, derivative) hears of the softcap.
  template <typename OnSlope, typename AddBias>
  ATTENTILE_DEVICE void make_logits(Scores& scores, OnSlope on_slope, AddBias add_the_bias) const {
    scores.for_each(
        [&](float& score, int, int, int) { score = __fmul_rn(score, modifiers_.scale); });
    if constexpr (Facts::kGeneral) {
      expose_overflow(scores, modifiers_);
      const auto cap_with = [&](auto cap) {
        scores.for_each([&](float& score, int slab, int r, int column) {
          const Capped capped = cap(score);
          score = capped.logit;
          on_slope(slab, r, column, capped.derivative);
        });
      };
      if (!kIsSplit<Element> && modifiers_.softcap.cap >= 1 &&
          modifiers_.softcap.cap <= kLargestQuickCap) {
        cap_with([&](float logit) { return modifiers_.softcap.apply_quickly(logit); });
      } else if (modifiers_.softcap.present()) {
        cap_with([&](float logit) { return modifiers_.softcap.apply(logit); });
      }
      if ((flags_ & kTileBiased) != 0) add_the_bias();
      if (modifiers_.alibi_slopes.present()) apply_alibi(scores);
    }
    hide(scores);
  }

  ATTENTILE_DEVICE void make_logits(Scores& scores) const {
    make_logits(
        scores, [](int, int, int, float) {}, [&] { read_bias(scores); });
  }

  // Calls visit(value, distance), with the query's position minus the key's. Distances are measured
  // from the corner of a cell, so that long ones round the same way whatever the kernel's tiles.
  template <typename Visit>
  ATTENTILE_DEVICE void for_each_distance(Scores& values, Visit visit) const {
    static_assert(Scan::kCell % kKeys == 0);
    const int query = first_query_ % Scan::kCell;
    const int key = first_key_ % Scan::kCell;
    const auto corner = static_cast<float>(inputs_.geometry.offset_of(item_) +
                                           (first_query_ - query) - (first_key_ - key));
    const auto own = static_cast<float>(query + query_offset(0, 0, 0) - key - key_offset(0, 0, 0));
    values.for_each([&](float& value, int slab, int r, int column) {
      const int down = slab * kSlabRows + r * 8 - column;
      visit(value, corner + (own + (kTransposed ? -down : down)));
    });
  }

  // From the statistics that the forward pass saved; before dropout.
  ATTENTILE_DEVICE void logits_to_weights(Scores& scores) const {
    subtract_references(scores);
    exponentiate(scores, kLog2E);
  }

  // Zeroes the values that dropout takes and multiplies the others by `gain`.
  ATTENTILE_DEVICE void drop(Scores& values, float gain) const {
    if constexpr (Facts::kGeneral) {
      if (modifiers_.dropout_seed == nullptr) return;
      values.for_each([&](float& value, int slab, int r, int column) {
        const bool kept =
            modifiers_.dropout.keeps(entry(facts_.dropout, slab, r, column),
                                     dropout_key(first_key_ + key_offset(slab, r, column)));
        value = kept ? value * gain : 0;
      });
    }
  }

  // The delta of these rows leaves out what would cancel, so their other terms must go too.
  ATTENTILE_DEVICE void clear_fixed_rows(Scores& terms) const {
    if constexpr (kIsSplit<Element>) {
      if (!any_query([&](Range<int> keys) { return has_fixed_weight(modifiers_, keys); })) return;
      terms.for_each([&](float& term, int slab, int r, int column) {
        const Range<int> keys{entry(facts_.key_begin, slab, r, column),
                              entry(facts_.key_end, slab, r, column)};
        term = has_fixed_weight(modifiers_, keys) ? 0 : term;
      });
    }
  }

  // Turns dO V^T into what a weight is multiplied by to give its logit's gradient.
  ATTENTILE_DEVICE void centre_gradients(Scores& gradients) const {
    if constexpr (Facts::kGeneral) {
      if (inputs_.grad_weights.present()) {
        part_of(inputs_.grad_weights).read(gradients, [](float& sum, float given) {
          sum += given;
        });
      }
    }
    drop(gradients, modifiers_.dropout.gain);
    clear_fixed_rows(gradients);
    gradients.for_each([&](float& gradient, int slab, int r, int column) {
      gradient -= entry(facts_.delta, slab, r, column);
    });
  }

  // Turns Q K^T into the weights before dropout, and dO V^T into the gradient of scale * Q K^T.
  // on_logit(r, column, weight, gradient) hears of each logit's own gradient, before the softcap's.
  template <typename OnLogit>
  ATTENTILE_DEVICE void differentiate(Scores& scores, Scores& gradients, OnLogit on_logit) const {
    centre_gradients(gradients);
    Scores centred = gradients;
    float gain = modifiers_.scale * kLog2E;
    if (Facts::kGeneral || kIsSplit<Element> || flags_ != kTileLive ||
        !facts_.plain.covers(first_key_, kKeys)) {
      make_logits(
          scores,
          [&](int slab, int r, int column, float slope) { gradients.at(slab, r, column) *= slope; },
          [&] { read_bias(scores); });
      subtract_references(scores);
      gain = kLog2E;
    }
    exponentiate(scores, gain);
    gradients.for_each([&](float& gradient, int slab, int r, int column) {
      const float weight = scores.at(slab, r, column);
      // A hidden score's slope may be NaN, and so may the products of a wide kernel's padding.
      gradient = Facts::kGeneral && weight == 0 ? 0 : weight * gradient;
      on_logit(r, column, weight,
               Facts::kGeneral && weight == 0 ? 0 : weight * centred.at(slab, r, column));
    });
  }

  ATTENTILE_DEVICE void differentiate(Scores& scores, Scores& gradients) const {
    differentiate(scores, gradients, [](int, int, float, float) {});
  }

 private:
  static constexpr int kQueries = kTransposed ? Grid::kColumns : Grid::kWarpRows;
  static constexpr int kKeys = kTransposed ? Grid::kWarpRows : Grid::kColumns;
  static constexpr float kLargestQuickCap = 256;
  static_assert(kFactQueries % kQueries == 0);

  static ATTENTILE_DEVICE unsigned query_in_tile() {
    return kTransposed ? Grid::first_column() : Grid::first_row();
  }

  // Counted from the warp's first.
  static ATTENTILE_DEVICE int query_offset(int slab, int r, int column) {
    return kTransposed ? thread_first_column() + column : slab_row(slab, r);
  }
  static ATTENTILE_DEVICE int key_offset(int slab, int r, int column) {
    return kTransposed ? slab_row(slab, r) : thread_first_column() + column;
  }

  ATTENTILE_DEVICE int first_entry() const {
    if constexpr (kQueries == kFactQueries) return 0;
    return (kTransposed ? first_query_ : query_in_tile()) & (kFactQueries - 1);
  }

  template <typename T>
  ATTENTILE_DEVICE T entry(const T (&entries)[kFactQueries], int slab, int r, int column) const {
    if constexpr (kTransposed) return column_entry(entries + first_entry(), column);
    return entries[first_entry() + slab_row(slab, r)];
  }

  // Whether test(keys) holds for the run of keys of any of the warp's queries.
  template <int kCount = kQueries, typename Test>
  ATTENTILE_DEVICE bool any_query(Test test) const {
    bool holds = false;
#pragma unroll
    for (int first = 0; first < kCount; first += kWarpThreads) {
      const int query = (first_entry() & -kCount) + first + lane_index() % kCount;
      holds |= test(Range<int>{facts_.key_begin[query], facts_.key_end[query]});
    }
    return __any_sync(kWholeWarp, holds);
  }

  ATTENTILE_DEVICE void apply_mask(Scores& scores) const {
    constexpr int kWords = ceil_div(Grid::kColumns, 32);
    const Geometry& geometry = inputs_.geometry;
    const int first_word = first_key_ / 32;
    const int first_bit = first_key_ % 32 + key_offset(0, 0, 0);
    if constexpr (kTransposed) {
      // The warp's keys share a word, which each lane fetches for one query.
      uint32_t words[kWords];
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        words[i] =
            geometry.mask_word(item_, head_, first_query_ + i * 32 + lane_index(), first_word);
      }
      scores.for_each([&](float& score, int slab, int r, int column) {
        const uint32_t word =
            __shfl_sync(kWholeWarp, words[column / 32], thread_first_column() + column % 32);
        score = (word >> first_bit & 1U << (slab * kSlabRows + r * 8)) != 0 ? score : -kInfinity;
      });
    } else {
      uint32_t words[kThreadRows];
      scores.for_each([&](float& score, int slab, int r, int column) {
        if (column % 32 == 0) {
          words[r] = geometry.mask_word(item_, head_, first_query_ + slab_row(slab, r),
                                        first_word + column / 32) >>
                     first_bit;
        }
        score = (words[r] & 1U << column % 32) != 0 ? score : -kInfinity;
      });
    }
  }

  ATTENTILE_DEVICE void read_bias(Scores& scores) const {
    part_of(modifiers_.bias).read(scores, [](float& logit, float bias) {
      logit = Bias{bias}.apply(logit);
    });
  }

  ATTENTILE_DEVICE void apply_alibi(Scores& scores) const {
    const float slope = alibi_slope(modifiers_, item_, head_);
    for_each_distance(
        scores, [&](float& logit, float distance) { logit = Alibi{slope}.apply(logit, distance); });
  }

  ATTENTILE_DEVICE void subtract_references(Scores& scores) const {
    scores.for_each([&](float& logit, int slab, int r, int column) {
      logit -= entry(facts_.reference, slab, r, column);
    });
  }

  ATTENTILE_DEVICE void exponentiate(Scores& scores, float gain) const {
    scores.for_each([&](float& score, int slab, int r, int column) {
      score = fast_exp2(fmaf(score, gain, entry(facts_.shift, slab, r, column)));
    });
  }

  const Inputs& inputs_;
  const ScoreModifiers& modifiers_;
  const Facts& facts_;
  int item_;
  int head_;
  int first_query_;  // of the warp
  int first_key_;
  int flags_;
};

}  // namespace attentile::cuda::portable
