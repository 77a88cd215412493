// From q and k to the softmax's input. Every pass goes through here, and so gets the same bits:
// with huge logits, one rounding's difference from the saved maximum would overflow exp.
#pragma once

#include <cstdint>

#include "attention/cpu/block.hpp"
#include "attention/cpu/decode.hpp"
#include "attention/cpu/factors.hpp"
#include "attention/cpu/modifiers.hpp"
#include "attention/cpu/visibility.hpp"
#include "base/cpu/simd/product.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// The scale as two factors. The first is a power of two and so exact, and keeps q.k from
// leaving the range where the logit does not; the second is applied to the finished sum.
template <typename Real>
struct SplitScale {
  Real of_queries = 1;
  Real of_sums = 1;

  // Of scale * 2^shift.
  explicit SplitScale(double scale, int shift = 0) {
    // A large scale stays with the sums as far as it can, since it might overflow the queries.
    constexpr int kLargestForSums = 40;
    constexpr int kWidest = sizeof(Real) == 4 ? 120 : 1000;  // keeps the factor a normal number
    int exponent = 0;
    __builtin_frexp(scale, &exponent);
    exponent += shift;
    exponent = exponent <= 0 ? exponent - 1 : larger(exponent - kLargestForSums, 0);
    exponent = clamped(exponent, -kWidest, kWidest);
    of_queries = scale == 0 ? 0 : static_cast<Real>(__builtin_ldexp(1.0, exponent));
    of_sums = nearest_finite<Real>(__builtin_ldexp(scale, shift - exponent));
  }
};

template <typename Real>
class Logits {
 public:
  Logits(const Block& block, const Visibility<Real>& visibility, int64_t worker)
      : block_(block),
        call_(block.call()),
        visibility_(visibility),
        queries_(scratch_at<Real>(call_, worker, call_.plan.scratch.queries)),
        scale_(scale_of(0)),
        softcap_(call_.problem.softcap),
        bias_(ATTENTILE_OPERAND(call_, bias, block.item())),
        alibi_(block) {
    if (!visibility.keys().empty()) pack_queries();
  }

  const Alibi<Real>& alibi() const { return alibi_; }

  // Fills a panel, from a tile that has been read; hidden keys get -inf. With a softcap,
  // `cap_slopes` receives the derivative of each logit by its scaled product, unless it is null.
  void compute(const TileFactor<Real>& keys, Strip<Real> panel, Real* cap_slopes = nullptr) const {
    if (call_.plan.decode) {
      RowList list;
      keys.list(panel.keys, list);
      rows_.dot(list, list, decode_scales_, panel);
    } else {
      panels_.dot(keys, scale_.of_sums, panel);
    }
    modify(panel, block_.strips_from<Real>(panel.first_row), cap_slopes);
  }

  // Decoding, for all the block's rows at once. The start of `next` is prefetched.
  void compute(const RowList& keys, const RowList& next, Strip<Real> strips) const {
    rows_.dot(keys, next, decode_scales_, strips);
    modify(strips, ceil_div(block_.rows(), kLanes<Real>), nullptr);
  }

 private:
  SplitScale<Real> scale_of(int64_t row) const {
    const AttentionProblem& problem = call_.problem;
    return SplitScale<Real>(problem.scale *
                            block_.cache_scale(call_.scales.k, problem.key_heads, row));
  }

  void modify(Strip<Real> first, int64_t strips, Real* cap_slopes) const {
    for (int64_t vector = 0; vector < strips; ++vector) {
      const Strip<Real> strip = first.beside(vector);
      if (softcap_.present()) {
        softcap_.apply(strip, cap_slopes == nullptr ? nullptr : cap_slopes + vector * kLanes<Real>);
      }
      if (alibi_.present()) alibi_.apply(strip);
      if (bias_.present()) add_bias(block_, bias_, strip);
      visibility_.hide(strip);
    }
  }

  void pack_queries() {
    const TensorRows q = ATTENTILE_OPERAND(call_, q, block_.item());
    const int64_t features = call_.problem.key_features;
    if (!call_.plan.decode) return panels_.read(block_, q, features, scale_.of_queries, queries_);
    rows_.read(block_, q, features, queries_, [&](int64_t row) {
      const SplitScale<Real> scale = call_.scales.k.of_heads != nullptr ? scale_of(row) : scale_;
      decode_scales_[row] = scale.of_sums;
      return scale.of_queries;
    });
  }

  const Block& block_;
  const AttentionCall& call_;
  const Visibility<Real>& visibility_;
  Real* queries_;
  PanelFactor<Real> panels_;  // unless decoding
  DecodeFactor<Real> rows_;
  SplitScale<Real> scale_;
  Real decode_scales_[kCpuRowGranule];  // for the sums; the key heads of a float8 cache differ
  Softcap<Real> softcap_;
  TensorRows bias_;
  Alibi<Real> alibi_;
};

// Calls visit.operator()<kRough>(). Weights that get rounded to pairs need only a rough
// exponential.
template <typename Real, typename Visit>
ATTENTILE_INLINE auto with_roughness([[maybe_unused]] const AttentionCall& call,
                                     const Visit& visit) {
  if constexpr (kMayPair<Real>) {
    if (in_pairs(call)) return visit.template operator()<true>();
  }
  return visit.template operator()<false>();
}

// The rows' saved statistics, which turn logits into weights without a second look at the row.
template <typename Real>
class FinalSoftmax {
 public:
  void set(int64_t row, Real reference, Real log_sum) {
    references_[row] = reference;
    // A row with no key has only logits of -inf, which must not meet another infinity.
    log_sums_[row] = log_sum == -kInfinity<Real> ? 0 : log_sum;
  }

  // A function from logits to weights, for the vector of rows from `first_row`. A hidden key gets
  // -0, the mark of a gap, even in a row that is NaN.
  template <bool kRough = false>
  auto weights(int64_t first_row) const {
    return [reference = load(references_ + first_row),
            log_sum = load(log_sums_ + first_row)](Vector<Real> logits) {
      const Vector<Real> x = (logits - reference) - log_sum;
      const Vector<Real> weight = kRough ? rough_exponential(x) : exponential(x);
      return logits == -kInfinity<Real> ? -Vector<Real>{} : weight;
    };
  }

  // Turns a strip's logits into weights.
  void weigh(Strip<Real> strip) const {
    const auto weight_of = weights(strip.first_row);
    strip.transform(strip.keys, [&](int64_t /*key*/, Vector<Real> x) { return weight_of(x); });
  }

 private:
  Real references_[kCpuMaxBlockRows] = {};
  Real log_sums_[kCpuMaxBlockRows] = {};
};

}  // namespace attentile::cpu::ATTENTILE_ISA
