// One block's rows of the matrices that second derivatives are made of.
#pragma once

#include <cstdint>

#include "attention/tangent/cpu/logit_tangents.hpp"

namespace attentile::cpu::ATTENTILE_ISA::tangent_kernels {

template <typename Real>
class ScoreBlock {
  using Derivatives = tangent::ScoreDerivatives<Vector<Real>>;

 public:
  explicit ScoreBlock(const BlockPair& blocks)
      : blocks_(blocks),
        block_(blocks.primal),
        call_(blocks.call),
        problem_(call_.primal.problem),
        values_move_(call_.tangent.problem.layouts.v.present()),
        logits_(blocks, 0),
        dropout_(block_, call_.first_query),
        values_(TileFactor<Real>::of_values(block_, blocks.worker, TileUse::dots)),
        value_tangents_(TileFactor<Real>::of_values(blocks.tangent, blocks.worker, TileUse::dots)) {
    grad_out_.read(block_, ATTENTILE_OPERAND(call_.primal, grad_out, block_.item()),
                   problem_.value_features, 1,
                   blocks.scratch<Real>(call_.plan.primal.scratch.grad_out));
    const TensorRows terms(call_.score_layouts.row_terms, call_.score_data.row_terms,
                           problem_.batch, block_.item());
    for (int64_t row = 0; row < block_.rows(); ++row) {
      for (int64_t term = 0; term < 3; ++term)
        row_terms_[term][row] = *block_.row_of(terms, row, term).as<Real>();
    }
  }

  void run() {
    const FloatMode mode(Denormals::flushed);
    for (int64_t tile = 0; tile * kCpuTileKeys < problem_.keys; ++tile) {
      const Span keys = keys_of_tiles({tile, tile + 1}).intersect({0, problem_.keys});
      if (const Span live = logits_.start_tile(tile); !live.empty()) {
        values_.read(live);
        if (values_move_) value_tangents_.read(live);
      }
      for (int64_t row = 0; row < block_.rows(); row += kPanelRows<Real>) {
        const Span seen = logits_.keys_of_panel(row);
        if (!seen.empty()) compute(row, seen);
        for (int result = 0; result < Derivatives::kCount; ++result) write(result, row, keys, seen);
      }
    }
  }

 private:
  // Each result takes the place of a term that it was made from.
  static constexpr TangentPanel kResults[] = {TangentPanel::weights, TangentPanel::logit_tangents,
                                              TangentPanel::gradients, TangentPanel::spare};

  void compute(int64_t row, Span seen) const {
    const auto panel = [&](TangentPanel which) { return blocks_.panel<Real>(which, row, seen); };
    logits_.multiply(row, seen);
    if (problem_.softcap != 0) logits_.find_cap_slope_tangents(row, seen);
    logits_.add_modifiers(row, seen);
    grad_out_.dot(values_, 1, panel(TangentPanel::gradients));
    if (values_move_) {
      grad_out_.dot(value_tangents_, 1, panel(TangentPanel::spare));
    } else {
      fill_zeros(panel(TangentPanel::spare).data, seen.size() * kPanelRows<Real>);
    }
    blocks_.for_each_strip<Real>(row, [&](int64_t vector) { combine(row, vector, seen); });
  }

  void combine(int64_t panel_row, int64_t vector, Span seen) const {
    const auto strip = [&](TangentPanel which) {
      return blocks_.panel<Real>(which, panel_row, seen).beside(vector);
    };
    const Strip<Real> logits = strip(TangentPanel::weights);
    const int64_t row = logits.first_row;
    const Vector<Real> one = splat(Real{1});
    const bool drops = dropout_.present();
    const bool caps = problem_.softcap != 0;
    if (drops) {
      const Strip<Real> gains = strip(TangentPanel::dropout_gains);
      gains.transform(seen, [=](int64_t /*key*/, Vector<Real> /*old*/) { return one; });
      dropout_.apply(gains);
    }
    const auto weight_of = logits_.softmax().weights(row);
    const tangent::RowTerms<Vector<Real>> terms{
        load(row_terms_[0] + row), load(row_terms_[1] + row), load(row_terms_[2] + row)};
    for (int64_t key = seen.begin; key < seen.end; ++key) {
      const auto at = [first = logits.at(key)](TangentPanel which) {
        return first + BlockPair::offset_of<Real>(which);
      };
      const Vector<Real> logit = load(at(TangentPanel::weights));
      const Derivatives results = Derivatives::of(
          {weight_of(logit), drops ? load(at(TangentPanel::dropout_gains)) : one,
           load(at(TangentPanel::logit_tangents)), load(at(TangentPanel::gradients)),
           load(at(TangentPanel::spare)), caps ? load(at(TangentPanel::cap_slopes)) : one,
           caps ? load(at(TangentPanel::cap_slope_tangents)) : Vector<Real>{}},
          terms);
      ATTENTILE_UNROLL
      for (int result = 0; result < Derivatives::kCount; ++result) {
        store(at(kResults[result]),
              logit == -kInfinity<Real> ? Vector<Real>{} : results.values[result]);
      }
    }
  }

  // Of the tile's `keys`, only those that are `seen` have been computed.
  void write(int result, int64_t first_row, Span keys, Span seen) const {
    const TensorRows target(call_.score_layouts.results[result], call_.score_data.results[result],
                            problem_.batch, block_.item());
    if (!target.present()) return;
    static constexpr Real kZeros[kCpuTileKeys] = {};
    const int64_t end_row = smaller(first_row + kPanelRows<Real>, block_.rows());
    for (int64_t row = first_row; seen.size() < keys.size() && row < end_row; ++row)
      write_run<Real>(kZeros, keys.size(), 1, block_.row_of(target, row, keys.begin));
    if (seen.empty()) return;
    block_.for_each_row_of(blocks_.panel<Real>(kResults[result], first_row, seen),
                           [&](int64_t row, const Real* source) {
                             write_run<Real>(source, seen.size(), 1,
                                             block_.row_of(target, row, seen.begin));
                           });
  }

  const BlockPair& blocks_;
  const Block& block_;
  const TangentCall& call_;
  const AttentionProblem& problem_;
  bool values_move_;
  LogitTangents<Real> logits_;
  Dropout<Real> dropout_;
  TileFactor<Real> values_;
  TileFactor<Real> value_tangents_;
  PanelFactor<Real> grad_out_;
  Real row_terms_[3][kCpuMaxBlockRows] = {};
};

}  // namespace attentile::cpu::ATTENTILE_ISA::tangent_kernels
