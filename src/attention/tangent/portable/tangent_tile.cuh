// What the two tangent kernels share: their inputs, and a block's walk over its tiles.
#pragma once

#include "attention/gpu/saved_row.cuh"
#include "attention/portable/query_tile.cuh"
#include "attention/tangent/formulas.hpp"
#include "attention/tangent/gpu/launches.hpp"
#include "attention/tangent/tiles.hpp"

namespace attentile::cuda::tangent_kernels {

using namespace portable;

// An absent tangent borrows its tensor's address and sizes, and is loaded as zeros.
struct TangentOperand : OperandTensor {
  bool moves;

  ATTENTILE_DEVICE TileRows unless_absent(TileRows rows) const {
    if (!moves) rows.wanted = {};
    return rows;
  }
};

struct TangentInputs : Inputs {
  TangentOperand q_tangent, k_tangent, v_tangent;
  Numbers bias_tangent, slope_tangents;
  Strided<const float> row_stats;
  SavedRows saved;
  PortableLaunch launch;

  explicit TangentInputs(const Launch& given)
      : Inputs(given.primal, given.primal_splits),
        row_stats(given.primal.view<const float>(given.primal.data.row_stats,
                                                 given.primal.problem.layouts.row_stats)),
        saved(given.primal.problem),
        launch(given.tiles) {
    const Inputs moved(given.tangent, given.tangent_splits);
    const AttentionLayouts& layouts = given.tangent.problem.layouts;
    q_tangent = {layouts.q.present() ? moved.q : q, layouts.q.present()};
    k_tangent = {layouts.k.present() ? moved.k : k, layouts.k.present()};
    v_tangent = {layouts.v.present() ? moved.v : v, layouts.v.present()};
    bias_tangent = moved.modifiers.bias;
    slope_tangents = moved.modifiers.alibi_slopes;
  }
};

// A weight is exp2((logit - reference) * log2(e) + shift).
struct SavedFacts : KeyRuns {
  float shift[kFactQueries];
  float reference[kFactQueries];
};

// All that a block keeps in shared memory beside its tiles.
template <typename Element, typename Shape>
struct TangentFacts {
  QueryFacts<SavedFacts, Shape::kGeneral> facts[QueryTile<Shape>::kFactCount];
  QueryWork work;
  OperandRows key_tangents, value_tangents;
  RowMagnitudes<Element, Shape::kKept> query_magnitudes, query_tangent_magnitudes;
  RowMagnitudes<Element, Shape::kPassing> key_magnitudes, key_tangent_magnitudes;
  RowMagnitudes<Element, Shape::kPassing> value_magnitudes, value_tangent_magnitudes;
};

// Q K^T, and its tangent Q' K^T + Q K'^T, before the scale.
template <typename Grid>
struct ScoreProducts {
  MatrixOf<Grid> scores;
  MatrixOf<Grid> tangents;
  MatrixOf<Grid> more;  // the tangent's second term, where it cannot be added at once
};

template <typename Element, typename Shape>
class TangentTile : public QueryTile<Shape> {
  using Base = QueryTile<Shape>;

 public:
  using Grid = typename Shape::Grid;
  using Facts = QueryFacts<SavedFacts, Shape::kGeneral>;
  using Scores = ScoreTile<Element, Grid, Facts>;
  static constexpr bool kHasMore = kIsSplit<Element> || Shape::kWide;

  ATTENTILE_DEVICE TangentTile(const TangentInputs& inputs, TangentFacts<Element, Shape>& shared)
      : Base(inputs, shared.work), inputs_(inputs), shared_(shared) {}

  // For the whole block, and ends with a barrier. The weights will be times 2^gain_exponent.
  // Returns whether the references of all the rows are folded into their shifts.
  ATTENTILE_DEVICE bool prepare(float gain_exponent) {
    const RowSpan rows = Base::begin(inputs_.launch).rows;
    if (threadIdx.x == 0) {
      shared_.key_tangents =
          inputs_.k_tangent.rows(rows.item, rows.head / inputs_.heads_per_key_head);
      shared_.value_tangents =
          inputs_.v_tangent.rows(rows.item, rows.head / inputs_.heads_per_value_head);
    }
    find_key_runs(shared_.facts, inputs_, rows);
    const bool unfolded = threadIdx.x < Shape::kKept && read_statistics(rows, gain_exponent);
    const bool folded = !__syncthreads_or(unfolded);
    shared_.query_magnitudes.load(Base::queries());
    shared_.query_tangent_magnitudes.load(query_tangents());
    return folded;
  }

  ATTENTILE_DEVICE TileRows query_tangents() const {
    return inputs_.q_tangent.unless_absent(shared_.work.own_rows(inputs_.q_tangent));
  }
  ATTENTILE_DEVICE TileRows key_tangents(Step step) const {
    return passing(shared_.key_tangents, inputs_.k_tangent, step);
  }
  ATTENTILE_DEVICE TileRows value_tangents(Step step) const {
    return passing(shared_.value_tangents, inputs_.v_tangent, step);
  }

  ATTENTILE_DEVICE Scores scores_at(Step step) const {
    return {inputs_, shared_.facts, Base::place(step)};
  }

  ATTENTILE_DEVICE void load_magnitudes(Step step) const {
    shared_.key_magnitudes.load(Base::keys(step));
    shared_.key_tangent_magnitudes.load(key_tangents(step));
    shared_.value_magnitudes.load(Base::values(step));
    shared_.value_tangent_magnitudes.load(value_tangents(step));
  }

  // The three products, one after another through a PanelProduct that has been started on Q and K.
  template <typename Panels, typename Meanwhile>
  ATTENTILE_DEVICE void multiply_in_panels(Panels& panels, ScoreProducts<Grid>& products,
                                           bool needed, int& stage, Step step,
                                           Meanwhile meanwhile) const {
    panels.multiply(products.scores, needed, stage, Base::queries(), Base::keys(step),
                    [&] { panels.start(stage, query_tangents(), Base::keys(step)); });
    panels.multiply(products.tangents, needed, stage, query_tangents(), Base::keys(step),
                    [&] { panels.start(stage, Base::queries(), key_tangents(step)); });
    panels.multiply(products.more, needed, stage, Base::queries(), key_tangents(step), meanwhile);
  }

  // Once the magnitudes are there.
  ATTENTILE_DEVICE void complete(ScoreProducts<Grid>& products) const {
    if constexpr (kHasMore) {
      auto& [scores, tangents, more] = products;
      restore_magnitudes<Element, Grid>(scores, shared_.query_magnitudes, shared_.key_magnitudes);
      restore_magnitudes<Element, Grid>(tangents, shared_.query_tangent_magnitudes,
                                        shared_.key_magnitudes);
      restore_magnitudes<Element, Grid>(more, shared_.query_magnitudes,
                                        shared_.key_tangent_magnitudes);
      products.tangents.for_each([&](float& sum, int slab, int r, int column) {
        sum += products.more.at(slab, r, column);
      });
    }
  }

  // The general tier's way from the products to the weights and the logits' tangents.
  // on_cap(slab, r, column, slope) hears of the softcap while both matrices are as it left them.
  template <typename OnCap>
  ATTENTILE_DEVICE void weigh(const Scores& tile, ScoreProducts<Grid>& products,
                              OnCap on_cap) const {
    MatrixOf<Grid>& tangents = products.tangents;
    tangents.for_each([&](float& tangent, int, int, int) { tangent *= inputs_.modifiers.scale; });
    tile.make_logits(
        products.scores,
        [&](int slab, int r, int column, float slope) {
          tangents.at(slab, r, column) *= slope;
          on_cap(slab, r, column, slope);
        },
        [&] { add_bias(tile, inputs_.modifiers.bias, products.scores); });
    tile.logits_to_weights(products.scores);
    // The scan skips a bias of zeros, which says nothing of its tangent.
    if (inputs_.bias_tangent.present()) add_bias(tile, inputs_.bias_tangent, tangents);
    if (const Numbers& slopes = inputs_.slope_tangents; slopes.present()) {
      const Alibi alibi{
          read_number(slopes, slopes.offset(Base::rows().item, Base::rows().head, 0))};
      tile.for_each_distance(tangents, [&](float& tangent, float distance) {
        tangent = alibi.apply(tangent, distance);
      });
    }
  }

 private:
  static ATTENTILE_DEVICE void add_bias(const Scores& tile, const Numbers& bias,
                                        MatrixOf<Grid>& sums) {
    tile.part_of(bias).read(sums, [](float& sum, float term) { sum = Bias{term}.apply(sum); });
  }

  // For the thread that found the row's keys. Returns whether its reference is not folded.
  ATTENTILE_DEVICE bool read_statistics(const RowSpan& rows, float gain_exponent) {
    const int row = threadIdx.x;
    const int entry = row % kFactQueries;
    const int query = rows.first + row;
    Facts& facts = shared_.facts[row / kFactQueries];
    const float log_sum =
        row < rows.count ? inputs_.row_stats.at(rows.item, rows.head, query, 1) : -kInfinity;
    Exponent exponent;
    if (log_sum == -kInfinity) {
      facts.key_begin[entry] = facts.key_end[entry] = 0;
    } else {
      exponent =
          inputs_.saved.exponent(inputs_.modifiers, rows.item, rows.head, query,
                                 {facts.key_begin[entry], facts.key_end[entry]},
                                 inputs_.row_stats.at(rows.item, rows.head, query, 0), log_sum);
    }
    facts.reference[entry] = exponent.reference;
    facts.shift[entry] = exponent.shift + gain_exponent;
    return exponent.reference != 0;
  }

  ATTENTILE_DEVICE TileRows passing(const OperandRows& head, const TangentOperand& tensor,
                                    Step step) const {
    return tensor.unless_absent({{head.data, tensor.strides.row, tensor.columns, head.magnitudes},
                                 step.index * Shape::kPassing,
                                 shared_.work.seen});
  }

  const TangentInputs& inputs_;
  TangentFacts<Element, Shape>& shared_;
};

}  // namespace attentile::cuda::tangent_kernels
