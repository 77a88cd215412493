// The tangent kernel's products of whole rows, with mma.sync or, if compiled for Hopper, wgmma.
#pragma once

#include "attention/tangent/portable/tangent_tile.cuh"

namespace attentile::cuda::tangent_kernels {

// The view of a 16-bit tile that start_product() takes: 64 rows from the one of those that
// `first_row` lies in, or all rows as the terms of a sum.
template <typename Element, int kRows, int kColumns>
ATTENTILE_DEVICE SharedOperand<kRows, kColumns, false> rows_of(
    const OperandTile<Element, kRows, kColumns>& tile, int first_row = 0) {
  return {tile.address() + (first_row & -64) * kPanelRowBytes};
}

template <typename Element, int kRows, int kColumns>
ATTENTILE_DEVICE SharedOperand<kRows, kRows, true> terms_of(
    const OperandTile<Element, kRows, kColumns>& tile) {
  return {tile.address()};
}

template <typename Element, typename Shape>
struct ResidentScores {
  using Grid = typename Shape::Grid;
  static constexpr int kFeatures = Shape::kFeatures;

  OperandTile<Element, Shape::kKept, kFeatures> queries, query_tangents;
  OperandTile<Element, Shape::kPassing, kFeatures> keys, key_tangents;

  // With wgmma, for a whole warpgroup.
  ATTENTILE_DEVICE void multiply(ScoreProducts<Grid>& products, int columns) const {
    const int row = Grid::first_row();
    if constexpr (kUsesWgmma && !kIsSplit<Element>) {
      Accumulator<Shape::kPassing>& scores = products.scores.slabs[0];
      Accumulator<Shape::kPassing>& tangents = products.tangents.slabs[0];
      start_product<Element>(scores, Into::overwrite, rows_of(queries, row), rows_of(keys));
      start_product<Element>(tangents, Into::overwrite, rows_of(query_tangents, row),
                             rows_of(keys));
      start_product<Element>(tangents, Into::add, rows_of(queries, row), rows_of(key_tangents));
      tangents.finish();
      scores.pin_all();
    } else {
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
    Left first(weight_tangents, facts.value_magnitudes.from(0));
    if constexpr (kUsesWgmma && !kIsSplit<Element>) {
      Left second(weights, nullptr);
      second.parts[0][0].pin_all();
      start_product<Element>(sums.slabs[0], Into::add, first.parts[0][0], terms_of(values));
      start_product<Element>(sums.slabs[0], Into::add, second.parts[0][0],
                             terms_of(value_tangents));
      sums.slabs[0].finish();
    } else {
      add_weighted_rows(sums, first, values.over_rows(), columns);
      const Left second(weights, facts.value_tangent_magnitudes.from(0));
      add_weighted_rows(sums, second, value_tangents.over_rows(), columns);
    }
  }
};

}  // namespace attentile::cuda::tangent_kernels
