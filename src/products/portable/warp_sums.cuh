// A warp's 32 x 64 of a result tile, and the products that add to it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/cuda/ptx/mma.cuh"
#include "base/cuda/tile/warp_product.cuh"
#include "products/portable/factor_tile.cuh"

namespace attentile::cuda::products_kernels {

using Grid = WarpGrid<products::kTileRows, products::kTileColumns, kThreads / kWarpThreads, 2>;
using Sums = MatrixOf<Grid>;

inline constexpr int kSlices =
    kPanelRowBytes / 32;  // of a step: one product of the tensor cores each
inline constexpr int kColumnBlocks = Grid::kColumns / 16;

// The warp's share of a tile, as multiply_steps() reads it.
template <typename Tile>
struct WarpView {
  const Tile& tile;
  int first;

  ATTENTILE_DEVICE void load_left(uint32_t* words, int /*part*/, int block, int slice) const {
    tile.template load_fragment<true>(words, first, block, slice);
  }
  ATTENTILE_DEVICE void load_right(uint32_t* words, int /*part*/, int block, int slice) const {
    tile.template load_fragment<false>(words, first, block, slice);
  }
};

// Four float32 numbers, each as the sum of two TF32 ones.
struct SplitWords {
  uint32_t high[4];
  uint32_t low[4];

  ATTENTILE_DEVICE void split_high() {
#pragma unroll
    for (int i = 0; i < 4; ++i) low[i] = tf32_low_part(high[i]);
  }
};

// The tensor cores truncate their sums, so each slice starts from zero, smallest product first, and
// ordinary arithmetic adds it to the total.
template <typename Left, typename Right>
ATTENTILE_DEVICE void add_float32_slice(Sums& sums, const Left& a, const Right& b, int slice) {
  SplitWords left[Grid::kSlabs];
#pragma unroll
  for (int slab = 0; slab < Grid::kSlabs; ++slab) {
    a.load_left(left[slab].high, 0, slab, slice);
    left[slab].split_high();
  }
#pragma unroll
  for (int block = 0; block < kColumnBlocks; ++block) {
    SplitWords right;
    b.load_right(right.high, 0, block, slice);
    right.split_high();
    float terms[Grid::kSlabs][8] = {};
#pragma unroll
    for (int product = 0; product < 3; ++product) {
#pragma unroll
      for (int i = 0; i < 2 * Grid::kSlabs; ++i) {
        multiply_add_tf32(terms[i / 2] + i % 2 * 4,
                          product == 0 ? left[i / 2].low : left[i / 2].high,
                          (product == 1 ? right.low : right.high) + i % 2 * 2);
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * Grid::kSlabs; ++i)
      sums.slabs[i / 8].values[block * 8 + i % 8] += terms[i / 8][i % 8];
  }
}

template <typename Element, typename LeftTile, typename RightTile>
ATTENTILE_DEVICE void add_step(Sums& sums, const LeftTile& left, const RightTile& right) {
  const WarpView<LeftTile> a{left, Grid::first_row()};
  const WarpView<RightTile> b{right, 0};
  if constexpr (std::is_same_v<Element, float>) {
    // Unrolled, ptxas puts off the additions and runs out of registers.
#pragma unroll 1
    for (int slice = 0; slice < kSlices; ++slice) add_float32_slice(sums, a, b, slice);
  } else {
    multiply_steps<Element, kSlices, kColumnBlocks>(sums, a, b);
  }
}

}  // namespace attentile::cuda::products_kernels
