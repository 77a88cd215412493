// The queries' gradient alone: dQ = scale * dS K, where dS = P * (dO V^T - delta). A block owns its
// queries, so the result is the same on every run.
#pragma once

#include "attention/portable/delta_residuals.cuh"
#include "attention/portable/dispatch.hpp"
#include "attention/portable/query_tile.cuh"

namespace attentile::cuda::portable {

struct QueryGradientParameters {
  Inputs inputs;
  PortableLaunch launch;
  ResultRows grad_q;
  Strided<const float> grad_lse;
  bool partial_rows;
};

template <typename Element, typename Shape>
class QueryGradient {
  using Grid = typename Shape::Grid;
  using Facts = QueryFacts<QueryBlock, Shape::kGeneral>;

  struct ResidentTiles {
    typename Shape::template Resident<Element> of_keys, of_values;

    ATTENTILE_DEVICE auto& scores() { return of_keys; }
    ATTENTILE_DEVICE auto& gradients() { return of_values; }
    ATTENTILE_DEVICE auto& keys() { return of_keys.passing; }
  };

  struct WideTiles {
    typename Shape::template Panels<Element> panels;
    OperandTile<Element, Shape::kPassing, Shape::kFeatures> key_columns;

    ATTENTILE_DEVICE auto& scores() { return panels; }
    ATTENTILE_DEVICE auto& gradients() { return panels; }
    ATTENTILE_DEVICE auto& keys() { return key_columns; }
  };

 public:
  static constexpr int kThreads = Shape::kThreads;
  using Parameters = QueryGradientParameters;

  struct Shared : std::conditional_t<Shape::kWide, WideTiles, ResidentTiles> {
    Facts facts[QueryTile<Shape>::kFactCount];
    QueryWork work;
    RowMagnitudes<Element, Shape::kKept> query_magnitudes, grad_out_magnitudes;
    RowMagnitudes<Element, Shape::kPassing> key_magnitudes, value_magnitudes;
  };

  ATTENTILE_DEVICE QueryGradient(Shared& shared, const Parameters& parameters)
      : shared_(shared), parameters_(parameters) {}

  ATTENTILE_DEVICE void run() {
    const QueryWork work = work_.begin(parameters_.launch);
    if (work.rows.count <= 0) return;
    const TileRows queries = work.own_rows(inputs_.q);
    const TileRows grad_out = work.own_rows(inputs_.grad_out);
    load_query_blocks(shared_.facts, inputs_, work.rows,
                      inputs_.block_number(work.rows.item, work.rows.head, work.rows.first));
    commit_copies();
    shared_.gradients().keep(grad_out);
    shared_.scores().keep(queries);
    shared_.query_magnitudes.load(queries);
    shared_.grad_out_magnitudes.load(grad_out);
    commit_copies();
    wait_for_copies<1>();
    __syncthreads();

#pragma unroll 1
    for (bool first = true;; first = false) {
      DeltaResiduals residuals;
      sweep(residuals);
      if (!first || !corrects_deltas(residuals)) break;
    }
    store_results();
  }

 private:
  ATTENTILE_DEVICE void sweep(DeltaResiduals& residuals) {
    grad_q_.clear();
    int stage = 0;
    Step step = work_.first_step(shared_.facts);
    if (step.live()) shared_.gradients().start(stage, work_.grad_out(), work_.values(step));
    // V is needed first and K last, so each is refilled while the other is in use.
    while (step.live()) {
      const ScoreTile<Element, Grid, Facts> tile(inputs_, shared_.facts, work_.place(step));
      const bool needed = tile.sees_any();
      const Step next = work_.next_step();
      MatrixOf<Grid> gradients;
      shared_.gradients().multiply(
          gradients, needed, stage, work_.grad_out(), work_.values(step), [&] {
            shared_.scores().start(stage, work_.queries(), work_.keys(step));
            if constexpr (Shape::kWide)
              shared_.keys().template load<kThreads>(work_.keys(step), work_.first_column());
            shared_.key_magnitudes.load(work_.keys(step));
            shared_.value_magnitudes.load(work_.values(step));
          });
      MatrixOf<Grid> scores;
      shared_.scores().multiply(scores, needed, stage, work_.queries(), work_.keys(step), [&] {
        if (next.live()) shared_.gradients().start(stage, work_.grad_out(), work_.values(next));
      });
      if (needed) {
        restore_magnitudes<Element, Grid>(scores, shared_.query_magnitudes, shared_.key_magnitudes);
        restore_magnitudes<Element, Grid>(gradients, shared_.grad_out_magnitudes,
                                          shared_.value_magnitudes);
        tile.differentiate(scores, gradients, [&](int r, int column, float weight, float gradient) {
          if constexpr (kIsSplit<Element>) {
            residuals.add(r, weight, gradient,
                          column_entry(shared_.key_magnitudes.from(0), column));
          }
        });
        const WarpFragments<Element, Grid::kSlabs, Shape::kPassing> left(
            gradients, shared_.key_magnitudes.from(0));
        add_weighted_rows(grad_q_, left, shared_.keys().over_rows(),
                          inputs_.k.columns - work_.first_column());
      }
      step = next;
    }
    wait_for_all_copies();
  }

  // For the whole block.
  ATTENTILE_DEVICE bool corrects_deltas(DeltaResiduals& residuals) {
    if constexpr (kIsSplit<Element>) {
      static_assert(Grid::kSlabs == 1 && Grid::kAcross == 1);
      if (parameters_.partial_rows) return false;
      const int row = Grid::first_row();
      RowSpan rows = work_.tokens();
      rows.first += row;
      const int columns = smaller(inputs_.k.columns - work_.first_column(), int{Shape::kFeatures});
      return __syncthreads_or(residuals.correct(shared_.facts[row / kFactQueries],
                                                row % kFactQueries, rows, inputs_,
                                                parameters_.grad_lse, grad_q_.slabs[0], columns));
    }
    return false;
  }

  ATTENTILE_DEVICE void store_results() {
    const float scale = inputs_.modifiers.scale;
#pragma unroll
    for (int slab = 0; slab < Grid::kSlabs; ++slab) {
      const int row = Grid::first_row() + slab_row(slab, 0);
      const uint64_t blind = shared_.facts[row / kFactQueries].blind >> row % kFactQueries;
      clear_rows(grad_q_.slabs[slab], (blind & 1) != 0, (blind >> 8 & 1) != 0);
      store_rows<Element>(parameters_.grad_q,
                          slab_span(work_.tokens(), Grid::first_row() + slab * kSlabRows),
                          grad_q_.slabs[slab], {scale, scale}, work_.first_column());
    }
  }

  Shared& shared_;
  const Parameters& parameters_;
  const Inputs& inputs_ = parameters_.inputs;
  QueryTile<Shape> work_{inputs_, shared_.work};
  WarpMatrix<Grid::kSlabs, Shape::kFeatures> grad_q_;
};

// Left alone, ptxas takes so many registers for this one that only two blocks fit.
template <typename Shape>
inline constexpr int kResidentBlocksOf<QueryGradient<float, Shape>> =
    Shape::kTiles.products() == Products::wgmma&& Shape::kFeatures == 64 ? 3 : 1;

template <Products kProducts>
void launch_query_gradient(const LaunchArguments& args, const PortableAttentionPlan& plan) {
  const PortableLaunch& launch = *plan.query_gradient;
  const QueryGradientParameters parameters{
      {args, plan},
      launch,
      args.grad_q(),
      args.view<const float>(args.data.grad_lse, args.problem.layouts.grad_lse),
      args.problem.partial_rows};
  launch_listed<QueryGradient, portable_tiles::kQueryGradient, kProducts>(
      args, launch.tiles, launch.blocks(), parameters);
}

}  // namespace attentile::cuda::portable
