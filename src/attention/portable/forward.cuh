// The forward pass: out = softmax(Q K^T) V, a tile of keys at a time. K and V have one buffer each,
// which is refilled while the other is in use.
#pragma once

#include "attention/gpu/online_softmax.cuh"
#include "attention/portable/dispatch.hpp"
#include "attention/portable/query_tile.cuh"

namespace attentile::cuda::portable {

struct ForwardParameters {
  Inputs inputs;
  PortableLaunch launch;
  ResultRows out;
  RowStatistics statistics;
};

template <typename Element, typename Shape>
class Forward {
  using Grid = typename Shape::Grid;
  using Facts = QueryFacts<KeyRuns, Shape::kGeneral>;
  using Tile = ScoreTile<Element, Grid, Facts>;
  static constexpr int kSlabs = Grid::kSlabs;

 public:
  static constexpr int kThreads = Shape::kThreads;
  using Parameters = ForwardParameters;

  struct Shared {
    std::conditional_t<Shape::kWide, typename Shape::template Panels<Element>,
                       typename Shape::template Resident<Element>>
        scores;
    OperandTile<Element, Shape::kPassing, Shape::kFeatures> values;
    Facts facts[QueryTile<Shape>::kFactCount];
    QueryWork work;
    RowMagnitudes<Element, Shape::kKept> query_magnitudes;
    RowMagnitudes<Element, Shape::kPassing> key_magnitudes, value_magnitudes;
  };

  ATTENTILE_DEVICE Forward(Shared& shared, const Parameters& parameters)
      : shared_(shared), parameters_(parameters) {}

  ATTENTILE_DEVICE void run() {
    const QueryWork work = work_.begin(parameters_.launch);
    if (work.rows.count <= 0) return;
    const TileRows queries = work.own_rows(inputs_.q);
    shared_.scores.keep(queries);
    shared_.query_magnitudes.load(queries);
    find_key_runs(shared_.facts, inputs_, work.rows);
    __syncthreads();
    output_.clear();
    int stage = 0;
    Step step = work_.first_step(shared_.facts);
    if (step.live()) shared_.scores.start(stage, work_.queries(), work_.keys(step));
    while (step.live()) {
      const bool needed = tile_at(step).sees_any();
      MatrixOf<Grid> scores;
      shared_.scores.multiply(scores, needed, stage, work_.queries(), work_.keys(step), [&] {
        shared_.values.template load<kThreads>(work_.values(step), work_.first_column());
        shared_.key_magnitudes.load(work_.keys(step));
        shared_.value_magnitudes.load(work_.values(step));
      });
      const Step next = work_.next_step();
      wait_for_block_copies();
      if (next.live()) shared_.scores.start(stage, work_.queries(), work_.keys(next));
      if (needed) add_tile(tile_at(step), scores);
      step = next;
    }
    wait_for_all_copies();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) store_results(slab);
  }

 private:
  ATTENTILE_DEVICE Tile tile_at(Step step) const {
    return {inputs_, shared_.facts, work_.place(step)};
  }

  ATTENTILE_DEVICE void add_tile(const Tile& tile, MatrixOf<Grid>& scores) {
    restore_magnitudes<Element, Grid>(scores, shared_.query_magnitudes, shared_.key_magnitudes);
    if constexpr (Shape::kGeneral) {
      tile.make_logits(scores);
    } else {
      tile.hide(scores);
    }
    const float scale = Shape::kGeneral ? 1 : inputs_.modifiers.scale;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      float correction[kThreadRows];
      if (softmax_[slab].update(scores.slabs[slab], scale, correction)) [[unlikely]] {
        output_.slabs[slab].for_each([&](float& value, int r, int) { value *= correction[r]; });
      }
    }
    tile.drop(scores, 1);
    const WarpFragments<Element, kSlabs, Shape::kPassing> weights(scores,
                                                                  shared_.value_magnitudes.from(0));
    add_weighted_rows(output_, weights, shared_.values.over_rows(),
                      inputs_.v.columns - work_.first_column());
  }

  ATTENTILE_DEVICE void store_results(int slab) {
    const RowSpan rows = slab_span(work_.tokens(), Grid::first_row() + slab * kSlabRows);
    const OnlineSoftmax::Totals& totals = softmax_[slab].totals();
    float sums[kThreadRows];
    float factors[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int row = Grid::first_row() + slab_row(slab, r);
      const KeyRuns& runs = shared_.facts[row / kFactQueries];
      sums[r] = checked_sum(row_total(totals.partial_sum[r]),
                            {runs.key_begin[row % kFactQueries], runs.key_end[row % kFactQueries]});
      const RowResult result =
          finish_row(inputs_.modifiers, rows.item, rows.head, totals.reference[r], sums[r]);
      factors[r] = result.factor;
      if (lane_index() % 4 == 0 && thread_row(r) < rows.count && work_.first_column() == 0) {
        parameters_.statistics.write(rows.item, rows.head, rows.first + thread_row(r),
                                     result.reference, result.log_sum());
      }
    }
    clear_rows(output_.slabs[slab], sums[0] == 0, sums[1] == 0);
    store_rows<Element>(parameters_.out, rows, output_.slabs[slab], factors, work_.first_column());
  }

  Shared& shared_;
  const Parameters& parameters_;
  const Inputs& inputs_ = parameters_.inputs;
  QueryTile<Shape> work_{inputs_, shared_.work};
  WarpMatrix<kSlabs, Shape::kFeatures> output_;
  OnlineSoftmax softmax_[kSlabs];
};

template <Products kProducts>
void launch_forward(const LaunchArguments& args, const PortableAttentionPlan& plan) {
  const PortableLaunch& launch = *plan.forward;
  const ForwardParameters parameters{{args, plan}, launch, args.out(), args.statistics()};
  launch_listed<Forward, portable_tiles::kForward, kProducts>(args, launch.tiles, launch.blocks(),
                                                              parameters);
}

}  // namespace attentile::cuda::portable
