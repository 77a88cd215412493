// The tangent kernel's products of whole rows, with mma.sync or, if compiled for Hopper, wgmma.
#pragma once

#include "attention/tangent/portable/tangent_tile.cuh"

namespace attentile::cuda::tangent_kernels {

template <typename Element, typename Shape>
struct ResidentScores {
  using Grid = typename Shape::Grid;
  static constexpr int kFeatures = Shape::kFeatures;

  OperandTile<Element, Shape::kKept, kFeatures> queries, query_tangents;
  OperandTile<Element, Shape::kPassing, kFeatures> keys, key_tangents;

  // With wgmma, for a whole warpgroup.
  ATTENTILE_DEVICE void multiply(ScoreProducts<Grid>& products, int columns) const {
    const int row = Grid::first_row();
    const auto left = queries.over_columns(row);
    set_product<Element, kFeatures>(products.scores, left, keys.over_columns(), columns);
    set_product<Element, kFeatures>(products.tangents, query_tangents.over_columns(row),
                                    keys.over_columns(), columns);
    if constexpr (kIsSplit<Element>) {
      set_product<Element, kFeatures>(products.more, left, key_tangents.over_columns(), columns);
    } else {
      add_product<Element, kFeatures>(products.tangents, left, key_tangents.over_columns(),
                                      columns);
    }
  }
};

template <typename Element, typename Shape>
struct ValueTiles {
  using Grid = typename Shape::Grid;
  using Left = WarpFragments<Element, Grid::kSlabs, Shape::kPassing>;

  OperandTile<Element, Shape::kPassing, Shape::kFeatures> values, value_tangents;

  // sums += weight_tangents V + weights V'. It spoils both left factors.
  ATTENTILE_DEVICE void add_to(WarpMatrix<Grid::kSlabs, Shape::kFeatures>& sums,
                               MatrixOf<Grid>& weight_tangents, MatrixOf<Grid>& weights,
                               const TangentFacts<Element, Shape>& facts, int columns) const {
    const Left first(weight_tangents, facts.value_magnitudes.from(0));
    add_weighted_rows(sums, first, values.over_rows(), columns);
    const Left second(weights, facts.value_tangent_magnitudes.from(0));
    add_weighted_rows(sums, second, value_tangents.over_rows(), columns);
  }
};

}  // namespace attentile::cuda::tangent_kernels
