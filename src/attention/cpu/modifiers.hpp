// The score modifiers on the CPU: their arithmetic, and how each goes over a strip of scores.
#pragma once

#include <cstdint>

#include "attention/cpu/block.hpp"
#include "attention/score_modifiers.hpp"
#include "base/cpu/simd/math.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

template <typename Real>
Real nearest_finite(double value) {
  return static_cast<Real>(clamped<double>(value, -kLargest<Real>, kLargest<Real>));
}

template <typename Real>
struct VectorMath {
  using V = Vector<Real>;

  static ATTENTILE_INLINE Real infinity() { return kInfinity<Real>; }
  static ATTENTILE_INLINE V abs(V x) { return absolute(x); }
  static ATTENTILE_INLINE V add(V a, V b) { return a + b; }
  static ATTENTILE_INLINE V fma(V a, V b, V c) { return multiply_add(a, b, c); }
  static ATTENTILE_INLINE V tanh(V x) { return hyperbolic_tangent(x); }
  static Real exp(Real x) { return exponential(splat(x))[0]; }
  static ATTENTILE_INLINE V zero_unless(LanesOf<int32_t, Real> kept, Real x) {
    return reinterpret<V>(__builtin_convertvector(kept, VectorBits<Real>) & bits_of(splat(x)));
  }
};

template <typename Real>
using Sink = modifier::Sink<Real, VectorMath<Real>>;

template <typename Real>
class Softcap {
 public:
  explicit Softcap(double cap)
      : present_(cap != 0),
        formula_{nearest_finite<Real>(cap), present_ ? nearest_finite<Real>(1 / cap) : 0} {}

  bool present() const { return present_; }

  // `slopes`, unless null, receives the derivatives, kPanelRows apart.
  void apply(Strip<Real> strip, Real* slopes) const {
    strip.transform(strip.keys, [=, formula = formula_](int64_t key, Vector<Real> scores) {
      const auto [logits, derivatives] = formula.apply(scores);
      if (slopes != nullptr)
        store(slopes + (key - strip.keys.begin) * kPanelRows<Real>, derivatives);
      return logits;
    });
  }

  // Zeros stay as they are, since a hidden key's slope may be NaN.
  static void differentiate(Strip<Real> gradients, const Real* slopes) {
    gradients.transform(gradients.keys, [=](int64_t key, Vector<Real> gradient) {
      const Vector<Real> slope = load(slopes + (key - gradients.keys.begin) * kPanelRows<Real>);
      return gradient == Real{0} ? gradient : gradient * slope;
    });
  }

 private:
  bool present_;  // a cap too small for Real still caps
  modifier::Softcap<Real, VectorMath<Real>> formula_;
};

template <typename Real>
void add_bias(const Block& block, const TensorRows& bias, Strip<Real> strip) {
  using Bias = modifier::Bias<Vector<Real>, VectorMath<Real>>;
  block.for_each_column_of<Real>(
      bias, strip.first_row, strip.keys, [=](int64_t key, Vector<Real> term) {
        store(strip.at(key), Bias{term}.apply_or_hide(load(strip.at(key))));
      });
}

template <typename Real>
class Alibi {
 public:
  explicit Alibi(const Block& block) : first_key_(block.call().plan.first_key) {
    const TensorRows slopes = ATTENTILE_OPERAND(block.call(), alibi_slopes, block.item());
    present_ = slopes.present();
    if (!present_) return;
    for (int64_t row = 0; row < round_up(block.rows(), kLanes<Real>); ++row) {
      const int64_t query = block.query(row);
      slopes_[row] = read_first<Real>(slopes.row(block.head(row), query));
      positions_[row] = query + query_offset_of(block.call(), block.item(), query);
    }
  }

  bool present() const { return present_; }

  void apply(Strip<Real> strip) const {
    const auto distance_to = distances(strip);
    const Formula formula{load(slopes_ + strip.first_row)};
    strip.transform(strip.keys, [=](int64_t key, Vector<Real> scores) {
      return formula.apply(scores, distance_to(key));
    });
  }

  // For each row, the sum of a strip's numbers times their logits' derivatives in the slope.
  Vector<Real> dot_with_derivatives(Strip<Real> strip) const {
    const auto distance_to = distances(strip);
    Vector<Real> sum{};
    for (int64_t key = strip.keys.begin; key < strip.keys.end; ++key) {
      sum = multiply_add(load(strip.at(key)), Formula::slope_derivative(distance_to(key)), sum);
    }
    return sum;
  }

 private:
  using Formula = modifier::Alibi<Vector<Real>, VectorMath<Real>>;

  // A function from a key to its distances. They are measured from the tile, so that a long one
  // rounds the same way in every strip.
  auto distances(Strip<Real> strip) const {
    const int64_t origin = start_of_tile(strip.keys.begin, first_key_);
    Vector<Real> positions{};
    for (int64_t lane = 0; lane < kLanes<Real>; ++lane) {
      positions[lane] = static_cast<Real>(positions_[strip.first_row + lane] - origin);
    }
    return [=](int64_t key) { return positions - static_cast<Real>(key - origin); };
  }

  int64_t first_key_;
  bool present_ = false;
  int64_t positions_[kCpuMaxBlockRows];
  Real slopes_[kCpuMaxBlockRows];
};

template <typename Real>
class Dropout {
 public:
  // `first_query` is for a call that has only some of the queries that the bits were drawn for.
  explicit Dropout(const Block& block, int64_t first_query = 0)
      : present_(block.call().problem.dropout_p > 0),
        sequences_(block.call().sequences),
        formula_(Formula::with_probability(block.call().problem.dropout_p)) {
    if (!present_) return;
    const auto seed = load_as<int64_t>(block.call().data.dropout_seed);
    Owner owner{block.item(), {0, block.call().problem.queries}};
    if (sequences_.present()) owner = {};
    for (int64_t row = 0; row < round_up(block.rows(), kLanes<Real>); ++row) {
      const int64_t query = block.query(row);
      if (!owner.tokens.covers(query, 1)) owner = owner_of(sequences_.queries, query);
      const auto state =
          dropout_row(seed, owner.item, block.head(row), first_query + query - owner.tokens.begin);
      factors_[row] = state.factor;
      terms_[row] = state.term;
    }
  }

  bool present() const { return present_; }

  void apply(Strip<Real> strip) const {
    const DropoutRow<Words> rows{load_as<Words>(factors_ + strip.first_row),
                                 load_as<Words>(terms_ + strip.first_row)};
    // A key is numbered within its own sequence. That suits every row, since it is hidden from
    // those of the others.
    for (Span keys = strip.keys; !keys.empty();) {
      const Span own =
          sequences_.present() ? owner_of(sequences_.keys, keys.begin).tokens : Span{0, keys.end};
      strip.transform(keys.intersect(own), [=, formula = formula_](int64_t key, Vector<Real> x) {
        return formula.apply(x, formula.keeps(rows, dropout_key(key - own.begin)));
      });
      keys.begin = own.end;
    }
  }

 private:
  using Formula = modifier::Dropout<Real, VectorMath<Real>>;
  using Words = LanesOf<uint32_t, Real>;

  // A packed sequence draws the bits of the batch item that has its number.
  struct Owner {
    int64_t item = 0;
    Span tokens;
  };

  // A token outside every sequence has no weights, and stands alone.
  Owner owner_of(const varlen::Side& side, int64_t token) const {
    const int item = side.owner_of(token, sequences_.count);
    if (item == sequences_.count) return {item, {token, token + 1}};
    return {item, {side.offsets[item], side.offsets[item + 1]}};
  }

  bool present_;
  const varlen::Sequences& sequences_;
  Formula formula_;
  uint32_t factors_[kCpuMaxBlockRows];
  uint32_t terms_[kCpuMaxBlockRows];
};

}  // namespace attentile::cpu::ATTENTILE_ISA
