// What happens to scores between the product and the softmax, and to weights after it.
#pragma once

#include <cstdint>

#include "attention/cpu/block.hpp"
#include "attention/dropout.hpp"
#include "base/cpu/simd/math.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

template <typename Real>
Real nearest_finite(double value) {
  return static_cast<Real>(clamped<double>(value, -kLargest<Real>, kLargest<Real>));
}

// cap * tanh(score / cap), whose derivative is 1 - tanh^2.
template <typename Real>
class Softcap {
 public:
  explicit Softcap(double cap)
      : present_(cap != 0),
        cap_(nearest_finite<Real>(cap)),
        inverse_(present_ ? nearest_finite<Real>(1 / cap) : 0) {}

  bool present() const { return present_; }

  // `slopes`, unless null, receives the derivatives, kPanelRows apart.
  void apply(Strip<Real> strip, Real* slopes) const {
    // Below this tanh changes nothing, and a huge cap could make its argument underflow.
    constexpr auto kLinear = static_cast<Real>(sizeof(Real) == 4 ? 1e-4 : 1e-8);
    const Real cap = cap_;
    const Real inverse = inverse_;
    strip.transform(strip.keys, [=](int64_t key, Vector<Real> scores) {
      const Vector<Real> ratio = scores * inverse;
      const Vector<Real> tangent = hyperbolic_tangent(ratio);
      if (slopes != nullptr) {
        store(slopes + (key - strip.keys.begin) * kPanelRows<Real>,
              multiply_add(-tangent, tangent, splat<Real>(1)));
      }
      return absolute(ratio) < kLinear ? scores : tangent * cap;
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
  bool present_;
  Real cap_;
  Real inverse_;
};

// score + bias, whose derivative is 1 in both. A bias of -inf hides a score even if that is NaN.
template <typename Real>
void add_bias(const Block& block, const Operand& bias, Strip<Real> strip) {
  block.for_each_column_of<Real>(
      bias, strip.first_row, strip.keys, [=](int64_t key, Vector<Real> term) {
        store(strip.at(key), term == -kInfinity<Real> ? term : load(strip.at(key)) + term);
      });
}

// score - slope * |position - key|, whose derivative is 1.
template <typename Real>
class Alibi {
 public:
  explicit Alibi(const Block& block) {
    const Operand slopes = ATTENTILE_OPERAND(block.call(), alibi_slopes, block.item());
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
    const Vector<Real> falls = -load(slopes_ + strip.first_row);
    strip.transform(strip.keys, [=](int64_t key, Vector<Real> scores) {
      return multiply_add(falls, distance_to(key), scores);
    });
  }

  // For each row, the sum of a strip's numbers times their distances.
  Vector<Real> dot_with_distances(Strip<Real> strip) const {
    const auto distance_to = distances(strip);
    Vector<Real> sum{};
    for (int64_t key = strip.keys.begin; key < strip.keys.end; ++key) {
      sum = multiply_add(load(strip.at(key)), distance_to(key), sum);
    }
    return sum;
  }

 private:
  // A function from a key to its distances. They are measured from the tile, so that a long one
  // rounds the same way in every strip.
  auto distances(Strip<Real> strip) const {
    const int64_t origin = strip.keys.begin / kCpuTileKeys * kCpuTileKeys;
    Vector<Real> positions{};
    for (int64_t lane = 0; lane < kLanes<Real>; ++lane) {
      positions[lane] = static_cast<Real>(positions_[strip.first_row + lane] - origin);
    }
    return [=](int64_t key) { return absolute(positions - static_cast<Real>(key - origin)); };
  }

  bool present_ = false;
  int64_t positions_[kCpuMaxBlockRows] = {};
  Real slopes_[kCpuMaxBlockRows] = {};
};

// weight * (gain if kept, else 0), whose derivative is that same factor.
template <typename Real>
class Dropout {
 public:
  explicit Dropout(const Block& block)
      : present_(block.call().problem.dropout_p > 0),
        threshold_(dropout_threshold(block.call().problem.dropout_p)),
        gain_(static_cast<Real>(dropout_gain(block.call().problem.dropout_p))) {
    if (!present_) return;
    const auto seed = load_as<int64_t>(block.call().data.dropout_seed);
    for (int64_t row = 0; row < round_up(block.rows(), kLanes<Real>); ++row) {
      const auto state = dropout_row(seed, block.item(), block.head(row), block.query(row));
      first_[row] = state.first;
      second_[row] = state.second;
    }
  }

  bool present() const { return present_; }

  // A function from a key to its factors, for the vector of rows from `first_row`.
  auto factors(int64_t first_row) const {
    const DropoutRow<Words> rows{load_as<Words>(first_ + first_row),
                                 load_as<Words>(second_ + first_row)};
    return [rows, threshold = threshold_, gain = splat(gain_)](int64_t key) {
      const auto kept = __builtin_convertvector(rows.bits(key) >= threshold, VectorBits<Real>);
      return reinterpret<Vector<Real>>(kept & bits_of(gain));
    };
  }

  void apply(Strip<Real> strip) const {
    const auto factor = factors(strip.first_row);
    strip.transform(strip.keys, [&](int64_t key, Vector<Real> x) { return x * factor(key); });
  }

 private:
  using Words = LanesOf<uint32_t, Real>;

  bool present_;
  uint32_t threshold_;
  Real gain_;
  uint32_t first_[kCpuMaxBlockRows] = {};
  uint32_t second_[kCpuMaxBlockRows] = {};
};

}  // namespace attentile::cpu::ATTENTILE_ISA
