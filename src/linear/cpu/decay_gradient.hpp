// The gradient of log_decay in one chunk of one head. The pairs of a key before token t and a query
// from t on are of four kinds, by whether each lies in the chunk or outside it.
// Pairs that a reset parts are left out of the sums, since their weight of 0 would not hide a NaN.
#pragma once

#include <cstdint>

#include "linear/cpu/rows.hpp"
#include "linear/sweep_task.hpp"

namespace attentile::cpu::ATTENTILE_ISA::linear_kernels {

template <typename Real>
class DecayWorker {
  static constexpr int64_t kTokens = kChunkTokens;

 public:
  DecayWorker(const DecayGradient& step, const HeadId& head_id, int64_t chunk,
              Scratch<Real> scratch)
      : step_(step),
        sweep_(step.sweep),
        head_id_(head_id),
        chunk_(chunk),
        first_(chunk * kTokens),
        visible_keys_(KeyCount(sweep_, head_id).keys),
        key_features_(sweep_.u_columns),
        value_features_(sweep_.x_columns),
        queries_(sweep_, head_id),
        scratch_(scratch) {}

  void run() {
    const Tile<Real> q = read_transposed(sweep_.gate, sweep_.queries, key_features_);
    const Tile<Real> k = read_transposed(sweep_.u, visible_keys_, key_features_);
    const Tile<Real> grad_out = read_transposed(sweep_.x, sweep_.queries, value_features_);
    const Tile<Real> v = read_transposed(sweep_.y, visible_keys_, value_features_);
    for (int64_t t = 0; t < kTokens; ++t) {  // the normaliser's feature
      grad_out.row(value_features_)[t] = queries_.extra(first_ + t);
      v.row(value_features_)[t] = 1;
    }
    const Real* const earlier = sweep_.trace.matrix.find<const Real>(head_id_, chunk_);
    const Real* const later = step_.later.matrix.find<const Real>(head_id_, chunk_);
    const Real* const of_query = through_state(q, earlier, grad_out);
    const Real* const of_key = through_state(k, later, v);
    const Tile<Real> scores = products(q, k, key_features_);
    const Tile<Real> agreements = products(grad_out, v, value_features_ + 1);
    Decays<kTokens> decays;
    decays.template read<Real>(rows_of(sweep_.log_decay, head_id_), first_, kTokens, visible_keys_);

    double gradients[kTokens];
    double passing = decays.resets ? 0 : decays.total * overlap(earlier, later);
    for (int64_t t = 0; t < kTokens; ++t) {
      gradients[t] = passing;
      if (decays.next_reset[t] == kTokens) passing += of_key[t] * decays.after[t];
    }
    for (int64_t i = 0; i < kTokens; ++i) {
      double weights[kTokens];
      weights[i] = queries_.factor(first_ + i);
      for (int64_t j = i; j > 0; --j) weights[j - 1] = weights[j] * decays.own[j];
      const int64_t reset = decays.last_reset[i];
      double received = reset < 0 ? of_query[i] * decays.through[i] * weights[i] : 0;
      for (int64_t t = larger<int64_t>(reset, 0); t <= i; ++t) {
        gradients[t] += received;
        received += weights[t] * scores.row(i)[t] * agreements.row(i)[t];
      }
    }
    write(gradients);
  }

 private:
  // A row for each feature, and room for one more.
  Tile<Real> read_transposed(const MappedView& given, int64_t end, int64_t columns) {
    const Tile<Real> transposed = scratch_.take(cpu_pitch(columns + 1), kTokens);
    const Tile<Real> step = Scratch<Real>(scratch_).take(kStepTokens, columns);
    const MappedRows rows(given, head_id_, end, 0, columns);
    for (int64_t t = 0; t < kTokens; t += kStepTokens) {
      rows.read(first_ + t, kStepTokens, step, kStepTokens);
      transpose_step(step, columns, {transposed.data + t, transposed.pitch});
    }
    return transposed;
  }

  // For each token, its column of `left` times the state times its column of `right`.
  const Real* through_state(Tile<Real> left, const Real* state, Tile<Real> right) {
    const Tile<Real> totals = scratch_.take(1, kTokens);
    const Tile<Real> product = Scratch<Real>(scratch_).take(key_features_, kTokens);
    totals.clear(1);
    product.clear(key_features_);
    product.add_product({state, value_features_, 1}, right, key_features_, value_features_,
                        kTokens);
    if (sweep_.tracks_sum) {
      product.add_product({state + key_features_ * value_features_, 1, 1},
                          {right.row(value_features_), right.pitch}, key_features_, 1, kTokens);
    }
    for (int64_t feature = 0; feature < key_features_; ++feature) {
      transform(totals.data, kTokens, [&](Vector<Real> total, int64_t t) {
        return multiply_add(load(left.row(feature) + t), load(product.row(feature) + t), total);
      });
    }
    return totals.data;
  }

  Tile<Real> products(Tile<Real> of_queries, Tile<Real> of_keys, int64_t depth) {
    const Tile<Real> result = scratch_.take(kTokens, kTokens);
    result.clear(kTokens);
    result.add_product(of_queries.left_transposed(), of_keys, kTokens, depth, kTokens);
    return result;
  }

  // From the keys before the chunk to the queries after it. A state's sum follows its matrix.
  double overlap(const Real* earlier, const Real* later) const {
    const int64_t count = key_features_ * (value_features_ + (sweep_.tracks_sum ? 1 : 0));
    return dot_product<Real, 32>(earlier, later, count);
  }

  void write(const double* gradients) const {
    double total = 0;
    for (int64_t t = 0; t < smaller(sweep_.keys - first_, kTokens); ++t) {
      const double gradient = first_ + t < visible_keys_ ? gradients[t] : 0;
      total += gradient;
      if (!step_.totals)
        step_.result.find<Real>(head_id_)[first_ + t] = static_cast<Real>(gradient);
    }
    if (step_.totals) *step_.result.find<Real>(head_id_, chunk_) = static_cast<Real>(total);
  }

  const DecayGradient& step_;
  const Sweep& sweep_;
  const HeadId& head_id_;
  int64_t chunk_;
  int64_t first_;
  int64_t visible_keys_;
  int64_t key_features_;
  int64_t value_features_;
  QueryTerms<Real> queries_;
  Scratch<Real> scratch_;
};

}  // namespace attentile::cpu::ATTENTILE_ISA::linear_kernels
