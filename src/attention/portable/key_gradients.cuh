// The keys' and values' gradients: dV = P^T dO and dK = scale * dS^T Q. P and dS are computed
// transposed, so a warp that has whole rows of them feeds these products from its registers. Where
// that would take too many registers they pass through shared memory, as dS does for dQ.
#pragma once

#include "attention/portable/dispatch.hpp"
#include "attention/portable/key_tile.cuh"
#include "attention/portable/query_sums.cuh"

namespace attentile::cuda::portable {

struct KeyGradientParameters {
  Inputs inputs;
  PortableLaunch launch;
  ResultRows grad_k;
  ResultRows grad_v;
  QuerySums query_sums;
};

template <typename Element, typename Shape>
class KeyGradients {
  static constexpr int kKeys = Shape::kKept;
  static constexpr int kQueries = Shape::kPassing;
  static constexpr int kFeatures = Shape::kFeatures;
  static constexpr int kWarps = Shape::kTiles.warps;
  static constexpr int kStages = Shape::kTiles.stages;
  static constexpr bool kSharesWeights = Shape::kTiles.shares_weights();
  static constexpr bool kSumsQueries = Shape::kTiles.sums_queries();
  static_assert(!kSharesWeights || kSumsQueries);

  using Grid = typename Shape::Grid;
  using ResultGrid = WarpGrid<kKeys, kFeatures, kWarps, kSharesWeights ? 2 : Grid::kSlabs>;
  using Facts = QueryFacts<QueryBlock, Shape::kGeneral>;
  using Scores = MatrixOf<Grid>;
  using Fragments = WarpFragments<Element, Grid::kSlabs, Grid::kColumns>;
  using ScoreBuffer = OperandTile<Element, kKeys, kQueries>;
  struct NoBuffer {};

  struct KeptRows {
    OperandTile<Element, kKeys, kFeatures> keys, values;
  };

  struct StageFacts {
    Facts facts[1];
    RowMagnitudes<Element, kQueries> query_magnitudes, grad_out_magnitudes;
  };

 public:
  static constexpr int kThreads = Shape::kThreads;
  using Parameters = KeyGradientParameters;

  struct Shared {
    std::conditional_t<Shape::kWide, typename Shape::template Panels<Element, kPanelColumns, true>,
                       KeptRows>
        kept;
    OperandTile<Element, kQueries, kFeatures> queries[kStages], grad_out[kStages];
    std::conditional_t<kSumsQueries, ScoreBuffer, NoBuffer> grad_scores;
    std::conditional_t<kSharesWeights, ScoreBuffer, NoBuffer> weights;
    StageFacts stages[kStages];
    KeyTile<Shape> work;
    RowMagnitudes<Element, kKeys> key_magnitudes, value_magnitudes;
  };

  ATTENTILE_DEVICE KeyGradients(Shared& shared, const Parameters& parameters)
      : shared_(shared), parameters_(parameters), inputs_(parameters.inputs), work_(shared.work) {}

  ATTENTILE_DEVICE void run() {
    if (threadIdx.x < kWarpThreads) {
      const KeyTile<Shape> work(inputs_, parameters_.launch);
      if (threadIdx.x == 0) shared_.work = work;
    }
    __syncthreads();
    if (work_.tokens().count <= 0) return;
    LiveSteps steps(0);
    grad_k_.clear();
    grad_v_.clear();
    TilePlace place = work_.next_place(inputs_, steps);
    if (place.flags != 0) start_first_copies(place);
    while (place.flags != 0) {
      const TilePlace next = work_.next_place(inputs_, steps);
      step(place, next);
      place = next;
    }
    store(parameters_.grad_k, grad_k_, inputs_.modifiers.scale);
    store(parameters_.grad_v, grad_v_, 1);
  }

 private:
  ATTENTILE_DEVICE void start_first_copies(const TilePlace& place) {
    shared_.key_magnitudes.load(work_.keys(inputs_));
    shared_.value_magnitudes.load(work_.values(inputs_));
    if constexpr (Shape::kWide) {
      shared_.kept.start(panel_stage_, work_.keys(inputs_), work_.queries(inputs_, place));
    } else {
      shared_.kept.keys.template load<kThreads>(work_.keys(inputs_));
      shared_.kept.values.template load<kThreads>(work_.values(inputs_));
      load_stage(0, place);
    }
  }

  ATTENTILE_DEVICE void load_stage(int stage, const TilePlace& place) {
    if (place.flags == 0) return;
    shared_.queries[stage].template load<kThreads>(work_.queries(inputs_, place),
                                                   work_.first_column());
    shared_.grad_out[stage].template load<kThreads>(work_.grad_out(inputs_, place),
                                                    work_.first_column());
    StageFacts& facts = shared_.stages[stage];
    load_query_blocks(facts.facts, inputs_, {place.item, place.head, place.first_query, kQueries},
                      work_.block_number(inputs_, place.head, place.first_query));
    facts.query_magnitudes.load(work_.queries(inputs_, place));
    facts.grad_out_magnitudes.load(work_.grad_out(inputs_, place));
  }

  // Queries that see no key may be padding that holds NaN, which a weight of 0 would not silence.
  ATTENTILE_DEVICE void zero_blind_queries(const TilePlace& place) {
    StageFacts& facts = shared_.stages[stage_];
    const uint64_t blind = facts.facts[0].blind >> place.first_query % kFactQueries;
    if (blind != 0) [[unlikely]] {
      shared_.queries[stage_].zero_rows(blind);
      shared_.grad_out[stage_].zero_rows(blind);
      facts.grad_out_magnitudes.zero_rows(blind);
      share_tiles();
    }
  }

  ATTENTILE_DEVICE void multiply(Scores& scores, Scores& gradients, const TilePlace& place,
                                 const TilePlace& next) {
    if constexpr (Shape::kWide) {
      auto& panels = shared_.kept;
      panels.multiply(
          scores, true, panel_stage_, work_.keys(inputs_), work_.queries(inputs_, place), [&] {
            panels.start(panel_stage_, work_.values(inputs_), work_.grad_out(inputs_, place));
            load_stage(0, place);
          });
      panels.multiply(gradients, true, panel_stage_, work_.values(inputs_),
                      work_.grad_out(inputs_, place), [&] {
                        if (next.flags != 0)
                          panels.start(panel_stage_, work_.keys(inputs_),
                                       work_.queries(inputs_, next));
                      });
      zero_blind_queries(place);
    } else {
      wait_for_block_copies();
      if constexpr (kStages == 2) load_stage(stage_ ^ 1, next);
      zero_blind_queries(place);
      set_product<Element, kFeatures, true>(
          scores, shared_.kept.keys.over_columns(Grid::first_row()),
          shared_.queries[stage_].over_columns(Grid::first_column()), inputs_.k.columns);
      set_product<Element, kFeatures, true>(
          gradients, shared_.kept.values.over_columns(Grid::first_row()),
          shared_.grad_out[stage_].over_columns(Grid::first_column()), inputs_.v.columns);
    }
  }

  ATTENTILE_DEVICE void step(const TilePlace& place, const TilePlace& next) {
    Scores scores;
    Scores gradients;
    multiply(scores, gradients, place, next);
    const StageFacts& facts = shared_.stages[stage_];
    restore_magnitudes<Element, Grid>(scores, shared_.key_magnitudes, facts.query_magnitudes);
    restore_magnitudes<Element, Grid>(gradients, shared_.value_magnitudes,
                                      facts.grad_out_magnitudes);
    const ScoreTile<Element, Grid, Facts, true> tile(inputs_, facts.facts, place);
    tile.differentiate(scores, gradients);
    tile.drop(scores, inputs_.modifiers.dropout.gain);

    const Fragments weights(scores, facts.grad_out_magnitudes.from(0));
    const auto passing_queries = shared_.queries[stage_].over_rows(ResultGrid::first_column());
    const auto passing_grad_out = shared_.grad_out[stage_].over_rows(ResultGrid::first_column());
    if constexpr (!kSharesWeights)
      add_weighted_rows(grad_v_, weights, passing_grad_out,
                        inputs_.v.columns - work_.first_column());
    const Fragments grad_scores(gradients, facts.query_magnitudes.from(0));
    const bool sums_queries = kSumsQueries && parameters_.query_sums.data != nullptr;
    if constexpr (kSumsQueries) {
      if (kSharesWeights || sums_queries)
        grad_scores.store(shared_.grad_scores, Grid::first_row(), Grid::first_column());
    }
    if constexpr (kSharesWeights) {
      weights.store(shared_.weights, Grid::first_row(), Grid::first_column());
      __syncthreads();
      add_product<Element, kQueries>(grad_v_, shared_.weights.over_columns(ResultGrid::first_row()),
                                     passing_grad_out);
      add_product<Element, kQueries>(
          grad_k_, shared_.grad_scores.over_columns(ResultGrid::first_row()), passing_queries);
    } else {
      add_weighted_rows(grad_k_, grad_scores, passing_queries,
                        inputs_.k.columns - work_.first_column());
    }

    // A single stage is refilled under dQ's product, or else under another block's work.
    constexpr bool kRefills = kStages == 1 && !Shape::kWide;
    if (kRefills || (sums_queries && !kSharesWeights)) __syncthreads();
    if constexpr (kRefills) load_stage(0, next);
    if constexpr (kStages == 2) stage_ ^= 1;
    if constexpr (kSumsQueries) {
      if (sums_queries) add_query_gradient(place);
    }
  }

  ATTENTILE_DEVICE void add_query_gradient(const TilePlace& place) const {
    using QueryGrid = WarpGrid<kQueries, kFeatures, kWarps, 2>;
    MatrixOf<QueryGrid> grad_q;
    set_product<Element, kKeys>(grad_q, shared_.grad_scores.over_rows(QueryGrid::first_row()),
                                shared_.kept.keys.over_rows(QueryGrid::first_column()));
    const int64_t first_query = int64_t{work_.block_number(inputs_, place.head, 0)} * kFactQueries +
                                (place.first_query + QueryGrid::first_row());
    parameters_.query_sums.add(grad_q, first_query >> 4, QueryGrid::first_column());
  }

  ATTENTILE_DEVICE void store(const ResultRows& target, const MatrixOf<ResultGrid>& gradient,
                              float factor) const {
    if (!target.present()) return;
#pragma unroll
    for (int slab = 0; slab < ResultGrid::kSlabs; ++slab) {
      store_rows<Element>(target,
                          slab_span(work_.tokens(), ResultGrid::first_row() + slab * kSlabRows),
                          gradient.slabs[slab], {factor, factor},
                          work_.first_column() + ResultGrid::first_column());
    }
  }

  Shared& shared_;
  const Parameters& parameters_;
  const Inputs& inputs_;
  const KeyTile<Shape>& work_;
  int stage_ = 0;
  int panel_stage_ = 0;
  MatrixOf<ResultGrid> grad_k_;
  MatrixOf<ResultGrid> grad_v_;
};

template <Products kProducts>
void launch_key_gradients(const LaunchArguments& args, const PortableAttentionPlan& plan) {
  const PortableLaunch& launch = *plan.key_gradients;
  const KeyGradientParameters parameters{
      {args, plan}, launch, args.grad_k(), args.grad_v(), {args, plan.sums_queries}};
  launch_listed<KeyGradients, portable_tiles::kKeyGradients, kProducts>(
      args, launch.tiles, launch.blocks(), parameters);
}

}  // namespace attentile::cuda::portable
