// The products A B^T of a block that keeps some rows of A while tiles of B's rows pass by. Both
// kinds are used in the same way: start(first), then multiply(result, meanwhile). That calls
// `meanwhile` once, behind a block barrier, to start the copies that should run under the product.
#pragma once

#include "base/cuda/tile/warp_product.cuh"

namespace attentile::cuda {

// A block barrier after which products see what any thread wrote to a tile.
ATTENTILE_DEVICE void share_tiles() {
  if constexpr (kUsesWgmma) fence_shared_writes();
  __syncthreads();
}

// Afterwards all that the block has asked for is there, and no warp is still in an earlier step.
ATTENTILE_DEVICE void wait_for_block_copies() {
  wait_for_all_copies();
  share_tiles();
}

// Whole rows stay in shared memory.
template <typename Element, typename Grid, int kKept, int kPassing, int kFeatures, int kThreads>
struct ResidentProduct {
  OperandTile<Element, kKept, kFeatures> kept;
  OperandTile<Element, kPassing, kFeatures> passing;

  ATTENTILE_DEVICE void keep(const TileRows& a) { kept.template load<kThreads>(a); }

  ATTENTILE_DEVICE void start(int /*stage*/, const TileRows& /*a*/, const TileRows& b) {
    passing.template load<kThreads>(b);
  }

  template <typename Meanwhile>
  ATTENTILE_DEVICE void multiply(MatrixOf<Grid>& result, bool needed, int& /*stage*/,
                                 const TileRows& /*a*/, const TileRows& b, Meanwhile meanwhile) {
    wait_for_block_copies();
    meanwhile();
    if (needed) {
      set_product<Element, kFeatures>(result, kept.over_columns(Grid::first_row()),
                                      passing.over_columns(Grid::first_column()), b.source.columns);
    } else {
      result
          .clear();  // left unset, it would hold its registers all the way round the caller's loop
    }
  }
};

// Rows of any length: both sides pass through two stages, kWidth columns at a time. Products of
// different tensors can follow each other through the same stages.
template <typename Element, typename Grid, int kKept, int kPassing, int kWidth, int kThreads,
          bool kSwapped = false>
struct PanelProduct {
  struct Stage {
    OperandTile<Element, kKept, kWidth> kept;
    OperandTile<Element, kPassing, kWidth> passing;
  } stages[2];

  ATTENTILE_DEVICE void keep(const TileRows& /*a*/) {}

  // `stage` is the one that is free. It starts at 0, and multiply() moves it on.
  ATTENTILE_DEVICE void start(int stage, const TileRows& a, const TileRows& b, int column = 0) {
    stages[stage].kept.template load<kThreads>(a, column);
    stages[stage].passing.template load<kThreads>(b, column);
  }

  template <typename Meanwhile>
  ATTENTILE_DEVICE void multiply(MatrixOf<Grid>& result, bool needed, int& stage, const TileRows& a,
                                 const TileRows& b, Meanwhile meanwhile) {
    result.clear();
#pragma unroll 1
    for (int column = 0; column < a.source.columns; column += kWidth) {
      const Stage& ready = stages[stage];
      stage ^= 1;
      wait_for_block_copies();
      if (column + kWidth < a.source.columns) {
        start(stage, a, b, column + kWidth);
      } else {
        meanwhile();
      }
      if (needed) {
        add_product<Element, kWidth, kSwapped>(result, ready.kept.over_columns(Grid::first_row()),
                                               ready.passing.over_columns(Grid::first_column()));
      }
    }
  }
};

}  // namespace attentile::cuda
