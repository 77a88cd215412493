// The tangents of one block's `out` and `lse`. With T for the logits' tangents and any centre c,
//   residual = sum of weight * (T - c)
//   out'     = sum of dropout * weight * ((T - c) * v + v') - residual * out
//   lse'     = c + residual
#pragma once

#include <cstdint>

#include "attention/cpu/gain.hpp"
#include "attention/tangent/cpu/logit_tangents.hpp"

namespace attentile::cpu::ATTENTILE_ISA::tangent_kernels {

// One attempt. All its sums are times the attempt's gain.
template <typename Real>
class TangentBlock {
 public:
  TangentBlock(const BlockPair& blocks, Attempt attempt)
      : blocks_(blocks),
        block_(blocks.primal),
        call_(blocks.call),
        attempt_(attempt),
        features_(call_.primal.problem.value_features),
        pitch_(call_.plan.primal.value_pitch),
        values_move_(call_.tangent.problem.layouts.v.present()),
        logits_(blocks, attempt_.exponent()),
        values_(TileFactor<Real>::of_values(block_, blocks.worker, TileUse::weighted_sums)),
        value_tangents_(
            TileFactor<Real>::of_values(blocks.tangent, blocks.worker, TileUse::weighted_sums)),
        sums_(blocks.scratch<Real>(call_.plan.sums)),
        totals_(blocks.scratch<Real>(call_.plan.totals)) {}

  // Returns whether the results are finite.
  bool run() {
    sweep();
    if (finish_rows(/*recentres=*/true)) {
      sweep();
      finish_rows(/*recentres=*/false);
    }
    return write();
  }

 private:
  Real* total_of(int64_t row) const { return totals_ + row * pitch_; }

  void sweep() {
    const FloatMode mode(Denormals::flushed);
    fill_zeros(totals_, block_.rows() * pitch_);
    fill_zeros(residuals_, kCpuMaxBlockRows);
    const Span tiles = tiles_of(logits_.keys());
    for (int64_t first = tiles.begin; first < tiles.end; first += kCpuSegmentTiles) {
      Real residuals[kCpuMaxBlockRows] = {};
      block_.clear_sums(sums_, features_, pitch_);
      for (int64_t tile = first; tile < smaller(first + kCpuSegmentTiles, tiles.end); ++tile)
        add_tile(tile, residuals);
      block_.unpack_sums(sums_, features_, pitch_,
                         [&](int64_t row, int64_t feature, Vector<Real> sum) {
                           AddTo<Real>{totals_ + feature, pitch_}(row, 0, sum);
                         });
      for (int64_t row = 0; row < block_.rows(); ++row) residuals_[row] += residuals[row];
    }
  }

  void add_tile(int64_t tile, Real* residuals) {
    const Span keys = logits_.start_tile(tile);
    if (keys.empty()) return;
    read(values_, keys);
    if (values_move_) read(value_tangents_, keys);
    for (int64_t row = 0; row < block_.rows(); row += kPanelRows<Real>) {
      const Span seen = logits_.keys_of_panel(row);
      if (seen.empty()) continue;
      logits_.multiply(row, seen);
      logits_.add_modifiers(row, seen);
      const Strip<Real> weights = blocks_.panel<Real>(TangentPanel::weights, row, seen);
      const Strip<Real> tangents = blocks_.panel<Real>(TangentPanel::logit_tangents, row, seen);
      blocks_.for_each_strip<Real>(row, [&](int64_t vector) {
        const Vector<Real> sum = with_roughness<Real>(call_.primal, [&]<bool kRough>() {
          return weigh<kRough>(weights.beside(vector), tangents.beside(vector));
        });
        AddTo<Real>{residuals + row, 0}(0, static_cast<int>(vector), sum);
        if (!logits_.dropout().present()) return;
        logits_.dropout().apply(weights.beside(vector));
        logits_.dropout().apply(tangents.beside(vector));
      });
      values_.add_weighted(tangents, sums_, nullptr);
      if (values_move_) value_tangents_.add_weighted(weights, sums_, nullptr);
    }
  }

  // Measuring finds the NaN that a hidden key may hold. Pairs have done so as they were packed.
  void read(TileFactor<Real>& tile, Span keys) const {
    tile.read(keys);
    if (!in_pairs(call_.primal)) tile.measure();
  }

  // Turns logits into weights, and their tangents T into weight * (T - c), whose sums it returns.
  // Hidden keys get -0 in both.
  template <bool kRough>
  Vector<Real> weigh(Strip<Real> logits, Strip<Real> tangents) const {
    const auto weight_of = logits_.softmax().template weights<kRough>(logits.first_row);
    const Vector<Real> centres = load(centres_ + logits.first_row);
    Vector<Real> sum{};
    logits.transform(logits.keys, [=, gain = attempt_.gain(), &sum](int64_t key, Vector<Real> x) {
      const Vector<Real> weight = weight_of(x);
      const Vector<Real> product = weight * (load(tangents.at(key)) - centres);
      const Vector<Real> term = x == -kInfinity<Real> ? weight : product;
      store(tangents.at(key), term);
      sum += term;
      return weight * gain;
    });
    return sum;
  }

  // Returns whether a row has been given a new centre. The others come out the same next time.
  bool finish_rows(bool recentres) {
    const TensorRows out = ATTENTILE_OPERAND(call_.primal, out, block_.item());
    Real* const own = total_of(block_.rows());
    bool moved = false;
    for (int64_t row = 0; row < block_.rows(); ++row) {
      const Real residual = residuals_[row] += sink_term(row);
      read_run(block_.row_of(out, row), features_, own);
      Vector<Real> subtracted{};
      Vector<Real> left{};
      for (int64_t feature = 0; feature < features_; feature += kLanes<Real>) {
        const Vector<Real> term = load(own + feature) * residual;
        const Vector<Real> result = load(total_of(row) + feature) - term;
        store(total_of(row) + feature, result);
        subtracted = at_least(subtracted, absolute(term));
        left = at_least(left, absolute(result));
      }
      if (recentres && largest_lane(subtracted) > tangent::kMostCancellation * largest_lane(left)) {
        centres_[row] = residual;
        moved = true;
      }
    }
    return moved;
  }

  static Real largest_lane(Vector<Real> sizes) {
    Real lanes[kLanes<Real>];
    store(lanes, sizes);
    return largest_of(lanes, kLanes<Real>);
  }

  Real sink_term(int64_t row) const {
    const TensorRows sinks = ATTENTILE_OPERAND(call_.primal, sinks, block_.item());
    if (!sinks.present()) return 0;
    const TensorRows moving = ATTENTILE_OPERAND(call_.tangent, sinks, block_.item());
    const auto of_head = [&](const TensorRows& tensor) {
      return read_first<Real>(tensor.row(block_.head(row), 0));
    };
    const int64_t lane = row % kLanes<Real>;
    const Real weight = logits_.softmax().weights(row - lane)(splat(of_head(sinks)))[lane];
    if (weight == 0) return 0;
    return weight * ((moving.present() ? of_head(moving) * attempt_.gain() : 0) - centres_[row]);
  }

  bool write() {
    const TensorRows out = ATTENTILE_OPERAND(call_.tangent, out, block_.item());
    const TensorRows lse = ATTENTILE_OPERAND(call_.tangent, lse, block_.item());
    for (int64_t row = 0; row < block_.rows(); ++row) {
      attempt_.write(total_of(row), features_, 1 / attempt_.gain(), block_.row_of(out, row));
      if (lse.present())
        attempt_.write_sum(centres_[row] + residuals_[row], block_.row_of(lse, row));
    }
    return !attempt_.needs_repair() && all_finite(totals_, block_.rows(), features_, pitch_);
  }

  const BlockPair& blocks_;
  const Block& block_;
  const TangentCall& call_;
  BackwardAttempt<Real> attempt_;
  int64_t features_;
  int64_t pitch_;
  bool values_move_;
  LogitTangents<Real> logits_;
  TileFactor<Real> values_;
  TileFactor<Real> value_tangents_;
  Real* sums_;
  Real* totals_;
  Real centres_[kCpuMaxBlockRows] = {};
  Real residuals_[kCpuMaxBlockRows] = {};
};

}  // namespace attentile::cpu::ATTENTILE_ISA::tangent_kernels
