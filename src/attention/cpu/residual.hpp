// Takes a rounding error out of the gradient of q, in the rows where it shows.
//
// A row's term comes from the saved `out`, and so is not rounded as the products grad_out . value
// are. That leaves a residual in the sum of the row's logit gradients, and residual * (the weighted
// mean of the keys) in its gradient of q. It is negligible unless the keys have much in common.
// Rounding the gradients to pairs of bfloat16 leaves an error of the same form.
#pragma once

#include <cstdint>

#include "attention/cpu/block.hpp"
#include "attention/cpu/score_gradients.hpp"
#include "base/cpu/simd/product.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

// The share of a row's gradient that the error may be. Errors are spread about zero, so those that
// stay below it come to less than half as much over many rows, which is within the accuracy rule.
inline double tolerated_share(ElementType type) {
  switch (type) {
    case ElementType::bfloat16:
      return 1.5e-2;
    case ElementType::float16:
      return 2.1e-3;
    case ElementType::float32:
      return 4.5e-6;
    default:
      return 1e-14;
  }
}

template <typename Real>
class ResidualCorrection {
 public:
  // `grad_q` holds the finished sums, as [folded head][query][feature].
  ResidualCorrection(const AttentionCall& call, int64_t worker, AddTo<Real> grad_q)
      : call_(call), worker_(worker), features_(call.problem.key_features), grad_q_(grad_q) {}

  // A bound picks the queries to look at. Whether a row changes depends only on the keys it sees.
  void run(const Block& block) const {
    Real tolerated[kCpuMaxBlockRows];
    find_tolerated_errors(block, tolerated);
    const int64_t near = ceil_div(kPanelRows<Real>, call_.plan.folded_heads);
    Span suspects;
    for (int64_t row = 0; row < block.rows(); ++row) {
      constexpr double kRoundingMargin = 1.001;
      const CpuRowSums& sums = row_sums_of(block, row);
      const int64_t query = block.query(row);
      // The rounding counts in full, and the residual by the row's sum of weights, at most 1.
      const double error =
          larger(__builtin_fabs(sums.rounding), __builtin_fabs(sums.rounding + residual_of(sums)));
      if (!shows(error, sums.largest_key * kRoundingMargin, tolerated[row])) continue;
      if (!suspects.empty() && query >= suspects.end + near) {
        correct(block.part(suspects));
        suspects = {};
      }
      suspects = suspects.bounding_range({query, query + 1});
    }
    if (!suspects.empty()) correct(block.part(suspects));
  }

 private:
  static double residual_of(const CpuRowSums& sums) {
    return sums.has_residual ? sums.residual : 0;
  }

  // Sizes are sums of magnitudes.
  static bool shows(double error, double key_size, Real tolerated) {
    return __builtin_fabs(error) * key_size > tolerated;
  }

  AddTo<Real> gradient_of(const Block& block, int64_t row) const {
    return grad_q_.at(block.row_among_heads(row), 0);
  }

  void find_tolerated_errors(const Block& block, Real* errors) const {
    sum_magnitudes(block.rows(), features_, errors,
                   [&](int64_t row) { return gradient_of(block, row).data; });
    scale_row(errors, block.rows(), tolerated_share(call_.problem.layouts.q.type));
  }

  void correct(const Block& block) const {
    Real weights[kCpuMaxBlockRows] = {};
    const Real* const means = find_mean_keys(block, weights);
    const auto mean_of = [&](int64_t row) { return means + row * call_.plan.key_pitch; };
    Real sizes[kCpuMaxBlockRows] = {};
    Real tolerated[kCpuMaxBlockRows] = {};
    sum_magnitudes(block.rows(), features_, sizes, mean_of);
    find_tolerated_errors(block, tolerated);
    for (int64_t row = 0; row < block.rows(); ++row) {
      const CpuRowSums& sums = row_sums_of(block, row);
      const double error =
          residual_of(sums) + (weights[row] > 0 ? sums.rounding / weights[row] : 0);
      if (!shows(error, sizes[row], tolerated[row])) continue;
      const auto factor = static_cast<Real>(-error);
      for (int64_t feature = 0; feature < features_; feature += kLanes<Real>) {
        gradient_of(block, row).at(0, feature)(0, 0, load(mean_of(row) + feature) * factor);
      }
    }
  }

  // As [row][feature]. A row's weights, which are added to `weights`, may come to less than 1.
  const Real* find_mean_keys(const Block& block, Real* weights) const {
    const CpuScratchLayout& scratch = call_.plan.scratch;
    Real* const panels = scratch_at<Real>(call_, worker_, scratch.sums);
    Real* const scores = scratch_at<Real>(call_, worker_, scratch.scores);
    block.clear_sums(panels, features_, call_.plan.key_pitch);
    SavedWeights<Real> saved(block, all_keys(call_), worker_, TileUse::both);
    saved.for_each_panel(block.rows(), scores, [&](Strip<Real> panel) {
      weigh(saved, panel, block.strips_from<Real>(panel.first_row), weights);
      saved.key_tile.measure();
      saved.key_tile.add_weighted(panel, panels, nullptr);
    });
    Real* const means = scratch_at<Real>(call_, worker_, scratch.query_rows);
    block.unpack_sums(panels, features_, call_.plan.key_pitch,
                      [&](int64_t row, int64_t feature, Vector<Real> x) {
                        store(means + row * call_.plan.key_pitch + feature, x);
                      });
    return means;
  }

  // With the softcap's derivative, which the gradient of q has too.
  void weigh(const SavedWeights<Real>& saved, Strip<Real> panel, int64_t strips, Real* sums) const {
    Real* const cap_slopes = scratch_at<Real>(call_, worker_, call_.plan.scratch.cap_slopes);
    saved.logits.compute(saved.key_tile, panel, cap_slopes);
    for (int64_t vector = 0; vector < strips; ++vector) {
      const Strip<Real> strip = panel.beside(vector);
      saved.softmax.weigh(strip);
      if (call_.problem.softcap != 0) {
        Softcap<Real>::differentiate(strip, cap_slopes + vector * kLanes<Real>);
      }
      Vector<Real> sum{};
      for (int64_t key = strip.keys.begin; key < strip.keys.end; ++key) sum += load(strip.at(key));
      AddTo<Real>{sums + strip.first_row, 0}(0, 0, sum);
    }
  }

  const AttentionCall& call_;
  int64_t worker_;
  int64_t features_;
  AddTo<Real> grad_q_;
};

}  // namespace attentile::cpu::ATTENTILE_ISA
