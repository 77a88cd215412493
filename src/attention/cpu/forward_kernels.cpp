// The forward pass: an online softmax over tiles of keys. See docs/internals/cpu.md.
#include <cstdint>

#include "attention/cpu/block.hpp"
#include "attention/cpu/decode.hpp"
#include "attention/cpu/factors.hpp"
#include "attention/cpu/gain.hpp"
#include "attention/cpu/kernels.hpp"
#include "attention/cpu/logits.hpp"
#include "attention/cpu/totals.hpp"
#include "base/cpu/runtime/float_mode.hpp"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

template <typename Real>
class OnlineSoftmax {
 public:
  OnlineSoftmax(int64_t rows, Real gain) : gain_(gain) {
    for (int64_t row = 0; row < rows; row += kLanes<Real>) {
      store(maxima_ + row, splat(-kLargest<Real>));
    }
  }

  Real maximum(int64_t row) const { return maxima_[row]; }
  Real sum(int64_t row) const { return sums_[row]; }  // times the gain

  // Turns logits into weights times the gain. Returns what the rows' earlier weights must be
  // multiplied by.
  template <bool kMarkGaps, bool kRough = false>
  Vector<Real> update(Strip<Real> strip) {
    const Vector<Real> previous = load(maxima_ + strip.first_row);
    const Vector<Real> largest = largest_in(strip, previous);
    const Real gain = gain_;
    Vector<Real> sum{};
    strip.transform(strip.keys, [&](int64_t /*key*/, Vector<Real> logits) {
      const Vector<Real> x = logits - largest;
      const Vector<Real> weights = kRough ? rough_exponential(x, gain) : exponential(x, gain);
      sum += weights;
      return kMarkGaps ? (logits == -kInfinity<Real> ? -Vector<Real>{} : weights) : weights;
    });
    const Vector<Real> shrink = exponential(previous - largest);
    store(maxima_ + strip.first_row, largest);
    store(sums_ + strip.first_row, multiply_add(load(sums_ + strip.first_row), shrink, sum));
    return shrink;
  }

 private:
  // Passes over NaN, which reaches the sum anyway.
  static Vector<Real> largest_in(Strip<Real> strip, Vector<Real> even) {
    Vector<Real> odd = at_least(even, load(strip.at(strip.keys.end - 1)));
    for (int64_t key = strip.keys.begin; key + 1 < strip.keys.end; key += 2) {
      even = at_least(even, load(strip.at(key)));
      odd = at_least(odd, load(strip.at(key + 1)));
    }
    return at_least(even, odd);
  }

  Real gain_;
  Real maxima_[kCpuMaxBlockRows] = {};
  Real sums_[kCpuMaxBlockRows] = {};
};

// One worker's pass over one block.
template <typename Real>
class ForwardBlock {
 public:
  ForwardBlock(const Block& block, int64_t split, int64_t worker)
      : block_(block),
        call_(block.call()),
        plan_(call_.plan),
        split_(split),
        features_(call_.problem.value_features),
        visibility_(block, share(), worker),
        logits_(block, visibility_, worker),
        dropout_(block),
        keys_(TileFactor<Real>::of_keys(block, worker, TileUse::dots)),
        values_(TileFactor<Real>::of_values(block, worker, TileUse::weighted_sums)),
        scores_(scratch_at<Real>(call_, worker, plan_.scratch.scores)),
        sums_(scratch_at<Real>(call_, worker, plan_.scratch.sums)),
        segment_totals_(block, scratch_at<Real>(call_, worker, plan_.scratch.segment_totals)) {
    // Lanes that the decode product leaves alone are never used, but should not be uninitialised.
    if (plan_.decode)
      fill_zeros(scores_, smaller(visibility_.keys().size(), kCpuTileKeys) * decode_pitch());
  }

  void attend(const Totals<Real>& totals) {
    const auto [first, end] = tiles_of_split();
    const Span tiles = tiles_of(visibility_.keys(), plan_.first_key).intersect({first, end});
    const int64_t step = plan_.segment_tiles;
    attend_segment(tiles.intersect({first, first + step}), totals);
    for (int64_t tile = first + step; tile < tiles.end; tile += step) {
      attend_segment(tiles.intersect({tile, tile + step}), segment_totals_);
      totals.merge(segment_totals_);
    }
  }

  void write_weights(const FinalSoftmax<Real>& softmax) {
    const TensorRows weights = ATTENTILE_OPERAND(call_, weights, block_.item());
    for (int64_t tile = 0; tile * kCpuTileKeys < call_.problem.keys; ++tile) {
      const Span keys = keys_of_tile(tile).intersect({0, call_.problem.keys});
      const Span live = keys.intersect(visibility_.keys());
      if (!live.empty()) keys_.read(live);
      for (int64_t row = 0; row < block_.rows(); row += kPanelRows<Real>) {
        fill_zeros(scores_, kCpuTileKeys * kPanelRows<Real>);
        const Strip<Real> whole{scores_, kPanelRows<Real>, row, keys};
        const Span seen = visibility_.keys_of_panel(row, keys);
        if (!seen.empty()) weigh(softmax, {whole.at(seen.begin), whole.pitch, row, seen});
        block_.for_each_row_of(whole, [&](int64_t at, const Real* source) {
          write_run<Real>(source, keys.size(), 1, block_.row_of(weights, at, keys.begin));
        });
      }
    }
  }

 private:
  // A split takes a part of a list, so that it need not read the rest.
  KeyShare share() const {
    const Span all = all_keys(call_).window;
    if (call_.lists == nullptr) return {all};
    const int64_t places = ceil_div(all.end, plan_.key_splits);
    return {all.intersect({split_ * places, (split_ + 1) * places})};
  }

  // Other splits share out the keys that the block sees, which may be few of those in a cache.
  Span tiles_of_split() const {
    const Span all = tiles_of(visibility_.keys(), plan_.first_key);
    if (call_.lists != nullptr) return all;
    const int64_t step = plan_.segment_tiles;
    const auto boundary = [&](int64_t at) {
      if (!call_.problem.batch_invariant) return all.begin + all.size() * at / plan_.key_splits;
      return at == plan_.key_splits ? all.end : (all.begin / step + at) * step;
    };
    return {boundary(split_), boundary(split_ + 1)};
  }

  Span keys_of_tile(int64_t tile) const { return keys_of_tiles({tile, tile + 1}, plan_.first_key); }

  int64_t decode_pitch() const {
    return round_up(plan_.folded_groups * padded_decode_rows(block_.rows() / plan_.folded_groups),
                    kLanes<Real>);
  }

  void attend_segment(Span tiles, const Totals<Real>& totals) {
    attempt_segment<Attempt::first, false>(tiles, totals);
    if (totals.finite()) return;
    // A hidden key's weight is 0, and 0 * NaN is NaN. That is rare enough to check for afterwards.
    attempt_segment<Attempt::first, true>(tiles, totals);
    if (totals.may_have_overflowed()) attempt_segment<Attempt::repair, true>(tiles, totals);
  }

  // Leaves the weighted values in sums_.
  template <bool kCareful>
  void add_up(Span tiles, OnlineSoftmax<Real>& softmax) {
    const FloatMode mode(Denormals::flushed);
    block_.clear_sums(sums_, features_, plan_.value_pitch);
    if (plan_.decode) return decode_tiles<kCareful>(tiles, softmax, {sums_, plan_.value_pitch});
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const Span keys = keys_of_tile(tile).intersect(visibility_.keys());
      if (visibility_.sees_any(keys)) attend_tile<kCareful>(keys, softmax);
    }
  }

  template <Attempt kAttempt, bool kCareful>
  void attempt_segment(Span tiles, const Totals<Real>& totals) {
    const Real gain = gain_of<Real>(Pass::forward, kAttempt);
    OnlineSoftmax<Real> softmax(block_.rows(), gain);
    add_up<kCareful>(tiles, softmax);
    const Real inverse_gain = 1 / gain;
    Real factors[kCpuMaxBlockRows];
    for (int64_t row = 0; row < block_.rows(); ++row) {
      totals.maximum(row) = softmax.maximum(row);
      totals.sum(row) = softmax.sum(row) * inverse_gain;
      factors[row] = softmax.sum(row) == 0 ? 0 : 1 / softmax.sum(row);
    }
    const AddTo<Real> rows{totals.values(0), Totals<Real>::pitch_in(plan_)};
    const auto write = [&, rows](int64_t row, int64_t feature, Vector<Real> sum) {
      Real* const target = rows.at(row, feature).data;
      Vector<Real> mean = sum * factors[row];
      if constexpr (kAttempt == Attempt::repair) {
        if (!dropout_.present()) mean = is_finite(sum) ? within_range(mean) : mean;
        mean = is_finite(load(target)) ? load(target) : mean;
      }
      store(target, mean);
    };
    block_.unpack_sums(sums_, features_, plan_.value_pitch, write);
  }

  template <bool kCareful>
  void attend_tile(Span keys, OnlineSoftmax<Real>& softmax) {
    keys_.read(keys);
    values_.read(keys);
    for (int64_t row = 0; row < block_.rows(); row += kPanelRows<Real>) {
      const Strip<Real> panel{scores_, kPanelRows<Real>, row, visibility_.keys_of_panel(row, keys)};
      if (panel.keys.empty()) continue;
      logits_.compute(keys_, panel);
      Shrinks<Real> shrinks{};
      for (int64_t vector = 0; vector < block_.strips_from<Real>(row); ++vector) {
        shrinks.of[vector] = with_roughness<Real>(call_, [&]<bool kRough>() {
          return softmax.template update<kCareful, kRough>(panel.beside(vector));
        });
        if (dropout_.present()) dropout_.apply(panel.beside(vector));
      }
      values_.template add_weighted<kCareful ? Gaps::right : Gaps::none>(panel, shrinks, sums_);
    }
  }

  // Each product prefetches the start of the next, so a tile's keys are listed a turn early.
  template <bool kCareful>
  void decode_tiles(Span tiles, OnlineSoftmax<Real>& softmax, AddTo<Real> rows) {
    RowList keys;
    RowList values;
    const auto list_next_keys = [&] {
      for (; !tiles.empty(); ++tiles.begin) {
        const Span seen = visibility_.keys_among(keys_of_tile(tiles.begin));
        if (seen.empty()) continue;
        keys_.reader().list(seen, keys);
        return true;
      }
      return false;
    };
    for (bool more = list_next_keys(); more;) {
      const Strip<Real> strips{scores_, decode_pitch(), 0, keys.keys};
      values_.reader().list(strips.keys, values);
      logits_.compute(keys, values, strips);
      for (int64_t vector = 0; vector * kLanes<Real> < block_.rows(); ++vector) {
        const Strip<Real> strip = strips.beside(vector);
        shrink_rows(softmax.template update<kCareful>(strip), strip.first_row, rows);
        if (dropout_.present()) dropout_.apply(strip);
      }
      ++tiles.begin;
      more = list_next_keys();
      add_decode_values<kCareful ? Gaps::left : Gaps::none>(
          DecodePass::of(block_, values, keys, features_), strips, rows);
    }
  }

  void shrink_rows(Vector<Real> shrinks, int64_t first_row, AddTo<Real> rows) const {
    for (int64_t lane = 0; lane < smaller(kLanes<Real>, block_.rows() - first_row); ++lane) {
      const Real shrink = shrinks[lane];
      if (shrink != 1) scale_row(rows.at(first_row + lane, 0).data, features_, shrink);
    }
  }

  void weigh(const FinalSoftmax<Real>& softmax, Strip<Real> panel) const {
    const FloatMode mode(Denormals::flushed);
    logits_.compute(keys_, panel);
    for (int64_t vector = 0; vector < block_.strips_from<Real>(panel.first_row); ++vector) {
      const Strip<Real> strip = panel.beside(vector);
      const auto weights = softmax.weights(strip.first_row);
      strip.transform(strip.keys,
                      [&](int64_t /*key*/, Vector<Real> x) { return absolute(weights(x)); });
      if (dropout_.present()) dropout_.apply(strip);
    }
  }

  const Block& block_;
  const AttentionCall& call_;
  const CpuAttentionPlan& plan_;
  int64_t split_;
  int64_t features_;
  Visibility<Real> visibility_;
  Logits<Real> logits_;
  Dropout<Real> dropout_;
  TileFactor<Real> keys_;
  TileFactor<Real> values_;
  Real* scores_;
  Real* sums_;
  Totals<Real> segment_totals_;
};

template <typename Real>
Totals<Real> split_totals(const Block& block, int64_t work) {
  const CpuAttentionPlan& plan = block.call().plan;
  const int64_t size = plan.block_queries * plan.folded_heads * Totals<Real>::pitch_in(plan);
  return {block, workspace_at<Real>(block.call(), plan.split_totals) + work * size};
}

template <typename Real>
void attend(const AttentionCall& call, int64_t worker, int64_t work) {
  const int64_t splits = call.plan.key_splits;
  const AmxScope amx(call);
  const Block block = Block::numbered(call, work / splits);
  ForwardBlock<Real> forward(block, work % splits, worker);
  const Totals<Real> totals =
      splits > 1 ? split_totals<Real>(block, work)
                 : Totals<Real>(block, scratch_at<Real>(call, worker, call.plan.scratch.totals));
  forward.attend(totals);
  if (splits > 1) return;
  if (!call.problem.layouts.weights.present()) return totals.write(nullptr);
  FinalSoftmax<Real> softmax;
  totals.write(&softmax);
  forward.write_weights(softmax);
}

template <typename Real>
void merge_splits(const AttentionCall& call, int64_t /*worker*/, int64_t index) {
  const int64_t splits = call.plan.key_splits;
  const Block block = Block::numbered(call, index);
  const Totals<Real> totals = split_totals<Real>(block, index * splits);
  for (int64_t split = 1; split < splits; ++split)
    totals.merge(split_totals<Real>(block, index * splits + split));
  totals.write(nullptr);
}

}  // namespace

// All sequences share one queue, so that prompts and decodes keep the same threads busy.
void attention_forward(const AttentionCall& call, const CpuAttentionPlan* plans, int64_t count) {
  const auto run = [&](int64_t workers, int64_t items, int64_t CpuAttentionPlan::*first,
                       void (*step)(const AttentionCall&, int64_t, int64_t)) {
    for_each_item(call.threads, smaller(workers, items), items, [&](int64_t worker, int64_t at) {
      const CpuAttentionPlan* plan = plans;
      for (int64_t left = count; left > 1; left -= left / 2) {
        if (plan[left / 2].*first <= at) plan += left / 2;
      }
      step({call.problem, *plan, call.data, call.workspace, call.threads, call.cache,
            call.sequences, call.scales, call.lists},
           worker, at - plan->*first);
    });
  };
  const CpuAttentionPlan& last = plans[count - 1];
  with_wide_type(call.problem.layouts.q.type, [&]<typename Real>() {
    run(last.threads, last.end_of_work(), &CpuAttentionPlan::first_work, attend<Real>);
    if (last.end_of_merges() == 0) return;
    // Merging a few rows takes less time than waking the threads would.
    const bool few = plans->decode && !call.problem.batch_invariant;
    run(few ? 1 : last.threads, last.end_of_merges(), &CpuAttentionPlan::first_merge,
        merge_splits<Real>);
  });
}

}  // namespace attentile::cpu::ATTENTILE_ISA
