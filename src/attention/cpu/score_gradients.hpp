// Recomputes a block's weights, and finds the gradients of its logits:
//   grad_logit = weight * (grad_weight - row_term)
//   grad_weight = dropout * (grad_out . value + grad_weights)
//   row_term = sum over the keys of weight * grad_weight, less grad_lse
// All three are times the gain.
#pragma once

#include <cstdint>

#include "attention/cpu/block.hpp"
#include "attention/cpu/factors.hpp"
#include "attention/cpu/logits.hpp"
#include "base/cpu/runtime/float_mode.hpp"

namespace attentile::cpu::ATTENTILE_ISA {

inline int64_t row_number(const AttentionCall& call, int64_t item, int64_t head, int64_t query) {
  return (item * call.problem.query_heads + head) * call.problem.queries + query;
}

template <typename Real>
Real& row_term_at(const AttentionCall& call, int64_t item, int64_t head, int64_t query) {
  return workspace_at<Real>(call, call.plan.row_terms)[row_number(call, item, head, query)];
}

inline CpuRowSums& row_sums_at(const AttentionCall& call, int64_t item, int64_t head,
                               int64_t query) {
  return workspace_at<CpuRowSums>(call, call.plan.row_sums)[row_number(call, item, head, query)];
}

inline CpuRowSums& row_sums_of(const Block& block, int64_t row) {
  return row_sums_at(block.call(), block.item(), block.head(row), block.query(row));
}

// The weights of a block for a share of the keys, from the statistics that the forward pass saved.
template <typename Real>
class SavedWeights {
 public:
  SavedWeights(const Block& block, KeyShare share, int64_t worker, TileUse use)
      : visibility(block, share, worker),
        logits(block, visibility, worker),
        dropout(block),
        key_tile(TileFactor<Real>::of_keys(block, worker, use)) {
    const TensorRows stats = ATTENTILE_OPERAND(block.call(), row_stats, block.item());
    for (int64_t row = 0; row < block.rows(); ++row) {
      softmax.set(row, *block.row_of(stats, row, 0).as<Real>(),
                  *block.row_of(stats, row, 1).as<Real>());
    }
  }

  // Calls visit(panel) for each panel that sees a key of key_tile, with `scores` as its memory.
  template <typename Visit>
  void for_each_panel(int64_t rows, Real* scores, const Visit& visit) {
    const FloatMode mode(Denormals::flushed);
    const Span tiles = tiles_of(visibility.keys());
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const Span keys = keys_of_tiles({tile, tile + 1}).intersect(visibility.keys());
      if (!visibility.sees_any(keys)) continue;
      key_tile.read(keys);
      for (int64_t row = 0; row < rows; row += kPanelRows<Real>) {
        const Strip<Real> panel{scores, kPanelRows<Real>, row, visibility.keys_of_panel(row, keys)};
        if (!panel.keys.empty()) visit(panel);
      }
    }
  }

  Visibility<Real> visibility;
  Logits<Real> logits;
  FinalSoftmax<Real> softmax;
  Dropout<Real> dropout;
  TileFactor<Real> key_tile;
};

// Whose gradient to find. They differ by the softcap's derivative.
enum class GradientOf { logits, scaled_products };

template <typename Real>
class ScoreGradients {
 public:
  ScoreGradients(const Block& block, KeyShare share, int64_t worker, GradientOf wanted, Real gain)
      : block_(block),
        call_(block.call()),
        saved_(block, share, worker, wanted == GradientOf::logits ? TileUse::dots : TileUse::both),
        value_tile_(TileFactor<Real>::of_values(block, worker, TileUse::dots)),
        grad_weights_(ATTENTILE_OPERAND(call_, grad_weights, block.item())),
        one_panel_(in_pairs(call_)),
        pitch_(one_panel_ ? kPanelRows<Real>
                          : round_up(block.rows(), kCpuRowGranule) + kCpuFeatureGranule),
        weights_(scratch_at<Real>(call_, worker, call_.plan.scratch.scores)),
        gradients_(scratch_at<Real>(call_, worker, call_.plan.scratch.grad_scores)),
        gain_(gain),
        adds_slope_terms_(wanted == GradientOf::scaled_products &&
                          call_.problem.layouts.grad_alibi_slopes.present()) {
    if (wanted == GradientOf::scaled_products && call_.problem.softcap != 0) {
      cap_slopes_ = scratch_at<Real>(call_, worker, call_.plan.scratch.cap_slopes);
    }
    if (keys().empty()) return;
    grad_out_.read(block, ATTENTILE_OPERAND(call_, grad_out, block.item()),
                   call_.problem.value_features, gain,
                   scratch_at<Real>(call_, worker, call_.plan.scratch.grad_out));
    for (int64_t row = 0; row < block.rows(); ++row) {
      row_terms_[row] = row_term_at<Real>(call_, block.item(), block.head(row), block.query(row));
    }
  }

  Span keys() const { return saved_.visibility.keys(); }

  // Moves on to a tile, unless the block sees none of it.
  bool start_tile(int64_t tile) {
    tile_keys_ = keys_of_tiles({tile, tile + 1}).intersect(keys());
    if (!saved_.visibility.sees_any(tile_keys_)) return false;
    saved_.key_tile.read(tile_keys_);
    value_tile_.read(tile_keys_);
    return true;
  }

  Span tile_keys() const { return tile_keys_; }
  TileFactor<Real>& key_tile() { return saved_.key_tile; }

  // The results for some keys of the tile, from `first_row` on. Weights are after dropout. With
  // pairs, each panel takes the place of the one before.
  Strip<Real> weights(int64_t first_row, Span keys) const {
    return part(weights_, first_row, keys);
  }
  Strip<Real> gradients(int64_t first_row, Span keys) const {
    return part(gradients_, first_row, keys);
  }

  // Computes both for one panel, and returns the keys that it covered. Hidden keys get -0 in both.
  Span compute_panel(int64_t first_row) {
    const Span keys = saved_.visibility.keys_of_panel(first_row, tile_keys_);
    if (keys.empty()) return {};
    saved_.logits.compute(saved_.key_tile, weights(first_row, keys), cap_slopes_);
    grad_out_.dot(value_tile_, 1, gradients(first_row, keys));
    for (int64_t vector = 0; vector < block_.strips_from<Real>(first_row); ++vector) {
      const int64_t row = first_row + vector * kLanes<Real>;
      if (grad_weights_.present()) add_grad_weights(gradients(row, keys));
      if (saved_.dropout.present()) saved_.dropout.apply(gradients(row, keys));
      add_to(gradient_sums_ + row, with_roughness<Real>(call_, [&]<bool kRough>() {
               return differentiate_softmax<kRough>(weights(row, keys), gradients(row, keys));
             }));
      if (adds_slope_terms_) {
        const Alibi<Real>& alibi = saved_.logits.alibi();
        add_to(slope_sums_ + row, alibi.dot_with_derivatives(gradients(row, keys)));
        add_to(distance_sums_ + row, -alibi.dot_with_derivatives(weights(row, keys)));
      }
      if (saved_.dropout.present()) saved_.dropout.apply(weights(row, keys));
      if (cap_slopes_ != nullptr) {
        Softcap<Real>::differentiate(gradients(row, keys), cap_slopes_ + vector * kLanes<Real>);
      }
    }
    return keys;
  }

  // panels[row] += the keys, each times its gradient.
  void add_weighted_keys(int64_t first_row, Span keys, Real* panels) {
    saved_.key_tile.add_weighted(gradients(first_row, keys), panels, roundings_ + first_row);
  }

  // Moves the sums over the panels so far to the rows' CpuRowSums.
  void flush_row_sums(Real largest_key) {
    for (int64_t row = 0; row < block_.rows(); ++row) {
      CpuRowSums& sums = row_sums_of(block_, row);
      sums.residual += gradient_sums_[row];
      sums.rounding += roundings_[row];
      sums.slope += slope_sums_[row];
      sums.mean_distance += distance_sums_[row];
      sums.largest_key = larger<double>(sums.largest_key, largest_key);
      gradient_sums_[row] = roundings_[row] = slope_sums_[row] = distance_sums_[row] = 0;
    }
  }

 private:
  Strip<Real> part(Real* buffer, int64_t first_row, Span keys) const {
    const int64_t column = one_panel_ ? first_row % kPanelRows<Real> : first_row;
    return {buffer + (keys.begin - tile_keys_.begin) * pitch_ + column, pitch_, first_row, keys};
  }

  void add_grad_weights(Strip<Real> strip) const {
    block_.for_each_column_of<Real>(grad_weights_, strip.first_row, strip.keys,
                                    [strip, gain = gain_](int64_t key, Vector<Real> term) {
                                      add_to(strip.at(key), term * gain);
                                    });
  }

  // Returns each row's sum of gradients.
  template <bool kRough>
  Vector<Real> differentiate_softmax(Strip<Real> logits, Strip<Real> gradients) const {
    const auto weight_of = saved_.softmax.template weights<kRough>(logits.first_row);
    const Vector<Real> row_terms = load(row_terms_ + logits.first_row);
    Vector<Real> sum{};
    logits.transform(logits.keys, [=, &sum](int64_t key, Vector<Real> logit) {
      const Vector<Real> weight = weight_of(logit);
      const Vector<Real> product = weight * (load(gradients.at(key)) - row_terms);
      const Vector<Real> gradient = logit == -kInfinity<Real> ? weight : product;
      store(gradients.at(key), gradient);
      sum += gradient;
      return weight;
    });
    return sum;
  }

  static void add_to(Real* sums, Vector<Real> terms) { store(sums, load(sums) + terms); }

  const Block& block_;
  const AttentionCall& call_;
  SavedWeights<Real> saved_;
  TileFactor<Real> value_tile_;
  TensorRows grad_weights_;
  bool one_panel_;
  int64_t pitch_;
  Real* weights_;
  Real* gradients_;
  PanelFactor<Real> grad_out_;
  Real gain_;
  bool adds_slope_terms_;
  Real* cap_slopes_ = nullptr;
  Real row_terms_[kCpuMaxBlockRows] = {};
  Real gradient_sums_[kCpuMaxBlockRows] = {};
  Real roundings_[kCpuMaxBlockRows] = {};
  Real slope_sums_[kCpuMaxBlockRows] = {};
  Real distance_sums_[kCpuMaxBlockRows] = {};
  Span tile_keys_;
};

}  // namespace attentile::cpu::ATTENTILE_ISA
