// A block's results over some of its keys: how they merge, and how they become the outputs.
#pragma once

#include <cstdint>

#include "attention/cpu/block.hpp"
#include "attention/cpu/gain.hpp"
#include "attention/cpu/logits.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// Rounding can take a mean of the largest numbers just past them.
template <typename V>
V within_range(V value) {
  const V largest = splat(kLargest<ScalarOf<V>>);
  return -at_least(-at_least(value, -largest), -largest);
}

// For each row the weighted mean of the values, then the largest logit and the sum of the weights.
// Weights are relative to that logit, which is the lowest finite number in a row that has seen no
// key.
template <typename Real>
class Totals {
 public:
  Totals(const Block& block, Real* data)
      : block_(block),
        data_(data),
        features_(block.call().problem.value_features),
        pitch_(pitch_in(block.call().plan)) {}

  static int64_t pitch_in(const CpuAttentionPlan& plan) {
    return plan.value_pitch + kCpuFeatureGranule;
  }

  Real* values(int64_t row) const { return data_ + row * pitch_; }
  Real& maximum(int64_t row) const { return values(row + 1)[-2]; }
  Real& sum(int64_t row) const { return values(row + 1)[-1]; }

  bool finite() const { return all_finite(data_, block_.rows(), features_, pitch_); }

  // Whether a row's weights are numbers, while its mean is not.
  bool may_have_overflowed() const {
    for (int64_t row = 0; row < block_.rows(); ++row) {
      if (sum(row) > 0 && !all_finite(values(row), 1, features_, pitch_)) return true;
    }
    return false;
  }

  void merge(const Totals& other) const {
    for (int64_t row = 0; row < block_.rows(); ++row) {
      if (other.sum(row) == 0) continue;
      const Real largest = larger(maximum(row), other.maximum(row));
      const Real ours = sum(row) * VectorMath<Real>::exp(maximum(row) - largest);
      const Real theirs = other.sum(row) * VectorMath<Real>::exp(other.maximum(row) - largest);
      const Real whole = ours + theirs;
      if (whole == 0) continue;
      for (int64_t feature = 0; feature < features_; feature += kLanes<Real>) {
        const Vector<Real> first = load(values(row) + feature) * (ours / whole);
        const Vector<Real> second = load(other.values(row) + feature) * (theirs / whole);
        const Vector<Real> mean = first + second;
        store(values(row) + feature,
              is_finite(first) & is_finite(second) ? within_range(mean) : mean);
      }
      maximum(row) = largest;
      sum(row) = whole;
    }
  }

  // Adds the sinks, and writes out, lse and row_stats. Fills `softmax` unless it is null.
  void write(FinalSoftmax<Real>* softmax) const {
    const AttentionCall& call = block_.call();
    const TensorRows sinks = ATTENTILE_OPERAND(call, sinks, block_.item());
    const TensorRows out = ATTENTILE_OPERAND(call, out, block_.item());
    const TensorRows lse = ATTENTILE_OPERAND(call, lse, block_.item());
    const TensorRows stats = ATTENTILE_OPERAND(call, row_stats, block_.item());
    for (int64_t row = 0; row < block_.rows(); ++row) {
      Real reference = maximum(row);
      Real denominator = sum(row);
      Real of_keys = denominator;
      if (sinks.present()) {
        const Sink<Real> sink{read_first<Real>(sinks.row(block_.head(row), 0))};
        const auto joined = sink.join(reference, denominator);
        reference = joined.reference;
        denominator = joined.sum;
        of_keys *= joined.correction;
      }
      const bool empty = denominator == 0;
      const Real scale = block_.cache_scale(call.scales.v, call.problem.value_heads, row);
      write_run(values(row), features_, empty ? 0 : of_keys / denominator * scale,
                block_.row_of(out, row));
      if (!lse.present() && !stats.present() && softmax == nullptr) continue;

      if (empty) reference = 0;
      const Real log_sum = empty ? -kInfinity<Real> : static_cast<Real>(__builtin_log(denominator));
      if (lse.present()) *block_.row_of(lse, row).as<Real>() = reference + log_sum;
      if (stats.present()) {
        *block_.row_of(stats, row, 0).as<Real>() = reference;
        *block_.row_of(stats, row, 1).as<Real>() = log_sum;
      }
      if (softmax != nullptr) softmax->set(row, reference, log_sum);
    }
  }

 private:
  const Block& block_;
  Real* data_;
  int64_t features_;
  int64_t pitch_;
};

}  // namespace attentile::cpu::ATTENTILE_ISA
