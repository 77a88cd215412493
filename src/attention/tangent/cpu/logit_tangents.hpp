// A block's logits and their tangents, a panel at a time.
#pragma once

#include <cstdint>

#include "attention/cpu/score_gradients.hpp"
#include "attention/tangent/cpu/kernels.hpp"
#include "attention/tangent/formulas.hpp"

namespace attentile::cpu::ATTENTILE_ISA::tangent_kernels {

// One worker's view of a block, in the call's own tensors and in their tangents.
struct BlockPair {
  const TangentCall& call;
  int64_t worker;
  Block primal;
  Block tangent{call.tangent, primal.item(), primal.head(0), primal.queries()};

  template <typename Real>
  Real* scratch(int64_t offset) const {
    return scratch_at<Real>(call.primal, worker, offset);
  }

  template <typename Real>
  static constexpr int64_t offset_of(TangentPanel which) {
    return static_cast<int64_t>(which) * kCpuTileKeys * kPanelRows<Real>;
  }

  template <typename Real>
  Strip<Real> panel(TangentPanel which, int64_t first_row, Span keys) const {
    return {scratch<Real>(call.plan.panels) + offset_of<Real>(which), kPanelRows<Real>, first_row,
            keys};
  }

  // Calls visit(vector) for each strip of a panel that has a real row.
  template <typename Real, typename Visit>
  ATTENTILE_INLINE void for_each_strip(int64_t first_row, const Visit& visit) const {
    for (int64_t vector = 0; vector < primal.strips_from<Real>(first_row); ++vector) visit(vector);
  }
};

template <typename Real>
class LogitTangents {
 public:
  // The tangents come out times 2^gain_exponent.
  LogitTangents(const BlockPair& blocks, int gain_exponent)
      : blocks_(blocks),
        problem_(blocks.call.primal.problem),
        moving_(blocks.call.tangent.problem.layouts),
        saved_(blocks.primal, all_keys(blocks.call.primal), blocks.worker, TileUse::dots),
        key_tangents_(TileFactor<Real>::of_keys(blocks.tangent, blocks.worker, TileUse::dots)),
        scale_(problem_.scale, gain_exponent),
        gain_(static_cast<Real>(__builtin_ldexp(1, gain_exponent))),
        alibi_(blocks.tangent),
        bias_(ATTENTILE_OPERAND(blocks.call.tangent, bias, blocks.primal.item())) {
    if (keys().empty()) return;
    const auto read = [&](PanelFactor<Real>& factor, const Block& block, int64_t buffer) {
      factor.read(block, ATTENTILE_OPERAND(block.call(), q, block.item()), problem_.key_features,
                  scale_.of_queries, blocks.scratch<Real>(buffer));
    };
    const CpuTangentPlan& plan = blocks.call.plan;
    read(queries_, blocks.primal, plan.primal.scratch.query_rows);
    if (moving_.q.present()) read(query_tangents_, blocks.tangent, plan.tangent.scratch.queries);
  }

  Span keys() const { return saved_.visibility.keys(); }
  const FinalSoftmax<Real>& softmax() const { return saved_.softmax; }
  const Dropout<Real>& dropout() const { return saved_.dropout; }

  // Moves on to a tile, and returns those of its keys that were read: none if the block sees none.
  Span start_tile(int64_t tile) {
    tile_keys_ = keys_of_tiles({tile, tile + 1}).intersect(keys());
    if (tile_keys_.empty() || !saved_.visibility.sees_any(tile_keys_)) return tile_keys_ = {};
    saved_.key_tile.read(tile_keys_);
    if (moving_.k.present()) key_tangents_.read(tile_keys_);
    return tile_keys_;
  }

  Span keys_of_panel(int64_t first_row) const {
    return saved_.visibility.keys_of_panel(first_row, tile_keys_);
  }

  // Fills the panel of the weights with logits, and that of their tangents as far as the softcap.
  void multiply(int64_t first_row, Span seen) const {
    const auto panel = [&](TangentPanel which) {
      return blocks_.panel<Real>(which, first_row, seen);
    };
    const Strip<Real> tangents = panel(TangentPanel::logit_tangents);
    Real* const slopes = problem_.softcap != 0 ? panel(TangentPanel::cap_slopes).data : nullptr;
    saved_.logits.compute(saved_.key_tile, panel(TangentPanel::weights), slopes);
    if (moving_.q.present()) query_tangents_.dot(saved_.key_tile, scale_.of_sums, tangents);
    if (moving_.k.present()) {
      const bool adds = moving_.q.present();
      queries_.dot(key_tangents_, scale_.of_sums, adds ? panel(TangentPanel::spare) : tangents);
      if (adds) add(panel(TangentPanel::spare), 1, tangents);
    } else if (!moving_.q.present()) {
      fill_zeros(tangents.data, seen.size() * kPanelRows<Real>);
    }
    if (slopes == nullptr) return;
    blocks_.for_each_strip<Real>(first_row, [&](int64_t vector) {
      Softcap<Real>::differentiate(tangents.beside(vector), slopes + vector * kLanes<Real>);
    });
  }

  // The bias and ALiBi are linear, so their tangents go through the same code as they do.
  void add_modifiers(int64_t first_row, Span seen) const {
    if (!alibi_.present() && !bias_.present()) return;
    const Strip<Real> terms = blocks_.panel<Real>(TangentPanel::spare, first_row, seen);
    fill_zeros(terms.data, seen.size() * kPanelRows<Real>);
    blocks_.for_each_strip<Real>(first_row, [&](int64_t vector) {
      if (alibi_.present()) alibi_.apply(terms.beside(vector));
      if (bias_.present()) add_bias(blocks_.tangent, bias_, terms.beside(vector));
    });
    add(terms, gain_, blocks_.panel<Real>(TangentPanel::logit_tangents, first_row, seen));
  }

  // For a call with a softcap and without a gain, between the two steps above. The logits as the
  // cap left them have not been kept, so it takes their product again.
  void find_cap_slope_tangents(int64_t first_row, Span seen) const {
    const Strip<Real> target =
        blocks_.panel<Real>(TangentPanel::cap_slope_tangents, first_row, seen);
    const Strip<Real> tangents = blocks_.panel<Real>(TangentPanel::logit_tangents, first_row, seen);
    const Real inverse = nearest_finite<Real>(1 / problem_.softcap);
    queries_.dot(saved_.key_tile, scale_.of_sums, target);
    blocks_.for_each_strip<Real>(first_row, [&](int64_t vector) {
      const Strip<Real> strip = target.beside(vector);
      Softcap<Real>(problem_.softcap).apply(strip, nullptr);
      strip.transform(seen, [&](int64_t key, Vector<Real> logit) {
        return tangent::cap_slope_tangent(logit, load(tangents.beside(vector).at(key)), inverse);
      });
    });
  }

 private:
  void add(Strip<Real> terms, Real factor, Strip<Real> sums) const {
    blocks_.for_each_strip<Real>(sums.first_row, [&](int64_t vector) {
      sums.beside(vector).transform(
          sums.keys, [strip = terms.beside(vector), factor](int64_t key, Vector<Real> sum) {
            return multiply_add(load(strip.at(key)), splat(factor), sum);
          });
    });
  }

  const BlockPair& blocks_;
  const AttentionProblem& problem_;
  const AttentionLayouts& moving_;
  SavedWeights<Real> saved_;
  TileFactor<Real> key_tangents_;
  PanelFactor<Real> queries_;
  PanelFactor<Real> query_tangents_;
  SplitScale<Real> scale_;
  Real gain_;
  Alibi<Real> alibi_;
  TensorRows bias_;
  Span tile_keys_;
};

}  // namespace attentile::cpu::ATTENTILE_ISA::tangent_kernels
