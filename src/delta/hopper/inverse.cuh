// A warpgroup inverts I + A, where A is 64 x 64 and strictly lower triangular.
//
// The matrix is cut into blocks of 16 x 16. Each warp inverts one diagonal block by substitution in
// float32, which gives D_i. The transpose X of the whole inverse then obeys
//
//   X_ji = -(sum over j <= k < i of X_jk A_ik^T) D_i^T,
//
// so warp j finds its row of blocks from left to right, with no further exchange.
#pragma once

#include "base/cuda/ptx/mma.cuh"
#include "delta/hopper/two_pieces.cuh"

namespace attentile::cuda::delta_kernels {

inline constexpr int kBlockSide = 16;

// A thread's place in its warpgroup. A loop that is short of registers makes one in each turn, so
// that what is derived from the lane is not computed ahead and held.
struct Place {
  int warp = warp_index() % kGroupWarps;
  int lane = fresh_thread_index() % kWarpThreads;

  // Of an accumulator.
  ATTENTILE_DEVICE int row(int r) const { return warp * kBlockSide + lane / 4 + 8 * r; }
  ATTENTILE_DEVICE int first_column() const { return lane % 4 * 2; }
};

struct InverseScratch {
  union Diagonal {
    float4 negated[kBlockSide][kBlockSide / 4];  // at first, the rows of -A_ii
    uint4 inverse[2][2][kBlockSide];  // then D_i^T, by piece, half of the columns and row
  };

  uint4 below[6][2][kWarpThreads];  // each -A_ik with k < i, by piece and lane
  Diagonal diagonal[kGroupWarps];

  static constexpr int index(int i, int k) { return i * (i - 1) / 2 + k; }
};

// The first half of start_inverse, after which `products` is no longer needed.
template <typename Piece>
ATTENTILE_DEVICE void share_blocks(InverseScratch& scratch, const Accumulator<64>& products,
                                   const float (&row_factors)[kThreadRows], Place place) {
  const auto [warp, lane] = place;
#pragma unroll
  for (int k = 0; k < kGroupWarps; ++k) {
    if (k > warp) continue;
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = -row_factors[i / 2 % 2] * products.values[8 * k + i];
    if (k < warp) {
      uint32_t high[4];
      uint32_t low[4];
      split_block<Piece>(values, high, low);
      // In this order the words are the transposed block as a right operand.
      auto& block = scratch.below[InverseScratch::index(warp, k)];
      block[0][lane] = {high[0], high[2], high[1], high[3]};
      block[1][lane] = {low[0], low[2], low[1], low[3]};
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        auto* const row =
            reinterpret_cast<float2*>(scratch.diagonal[warp].negated[lane / 4 + i % 2 * 8]);
        row[i / 2 * 4 + lane % 4] = {values[2 * i], values[2 * i + 1]};
      }
    }
  }
}

// The second half. A lane solves for one column, and each half of the warp stores half of it.
template <typename Piece>
ATTENTILE_DEVICE void invert_diagonal_block(InverseScratch& scratch, Place place) {
  InverseScratch::Diagonal& block = scratch.diagonal[place.warp];
  const int column = place.lane % kBlockSide;
  const int half = place.lane / kBlockSide;
  __syncwarp();
  float x[kBlockSide];
#pragma unroll
  for (int i = 0; i < kBlockSide; ++i) {
    // Otherwise ptxas loads the whole block ahead, and runs out of registers.
    if (i == 9 || i == 12 || i == 14) __syncwarp();
    x[i] = i == column ? 1.0F : 0.0F;
#pragma unroll
    for (int first = 0; first < i; first += 4) {
      const float4 four = block.negated[i][first / 4];
      const float entries[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int k = first; k < smaller(first + 4, i); ++k) x[i] = fmaf(entries[k % 4], x[k], x[i]);
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = half == 0 ? x[i] : x[i + 8];
  uint32_t high[4];
  uint32_t low[4];
  split_block<Piece>(x, high, low);
  block.inverse[0][half][column] = {high[0], high[1], high[2], high[3]};
  block.inverse[1][half][column] = {low[0], low[1], low[2], low[3]};
}

// A is the strictly lower part of diag(row_factors) products; the rest may hold anything. A barrier
// of the warpgroup must come between this and finish_inverse.
template <typename Piece>
ATTENTILE_DEVICE void start_inverse(InverseScratch& scratch, const Accumulator<64>& products,
                                    const float (&row_factors)[kThreadRows], Place place = {}) {
  share_blocks<Piece>(scratch, products, row_factors, place);
  invert_diagonal_block<Piece>(scratch, place);
}

// sums += a b, for blocks in two pieces. The product of the low pieces is too small to matter.
template <typename Piece>
ATTENTILE_DEVICE void add_block_product(float* sums, const uint32_t* a_high, const uint32_t* a_low,
                                        const uint32_t* b_high, const uint32_t* b_low) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    multiply_add<Piece>(sums + 4 * half, a_high, b_low + 2 * half);
    multiply_add<Piece>(sums + 4 * half, a_high, b_high + 2 * half);
    multiply_add<Piece>(sums + 4 * half, a_low, b_high + 2 * half);
  }
}

// Returns the transpose of the inverse.
template <typename Piece>
ATTENTILE_DEVICE TwoPieces<Piece> finish_inverse(const InverseScratch& scratch, Place place = {}) {
  const auto [warp, lane] = place;
  TwoPieces<Piece> x;
#pragma unroll
  for (int i = 0; i < kGroupWarps; ++i) {
    uint32_t* const high = x.high.words + 4 * i;
    uint32_t* const low = x.low.words + 4 * i;
    const uint32_t diagonal_high = shared_address(scratch.diagonal[i].inverse[0]) + lane * 16;
    const uint32_t diagonal_low = shared_address(scratch.diagonal[i].inverse[1]) + lane * 16;
    if (i == warp) {
      load_matrices(high, diagonal_high);
      load_matrices(low, diagonal_low);
    } else if (i == 0 || i < warp) {
#pragma unroll
      for (int word = 0; word < 4; ++word) high[word] = low[word] = 0;
    } else {
      float sums[8] = {};
#pragma unroll
      for (int k = 0; k < i; ++k) {
        const uint4 a = scratch.below[InverseScratch::index(i, k)][0][lane];
        const uint4 b = scratch.below[InverseScratch::index(i, k)][1][lane];
        const uint32_t pieces[2][4] = {{a.x, a.y, a.z, a.w}, {b.x, b.y, b.z, b.w}};
        add_block_product<Piece>(sums, x.high.words + 4 * k, x.low.words + 4 * k, pieces[0],
                                 pieces[1]);
      }
      uint32_t diagonal[2][4];
      load_transposed_matrices(diagonal[0], diagonal_high);
      load_transposed_matrices(diagonal[1], diagonal_low);
      split_block<Piece>(sums, high, low);
      float block[8] = {};
      add_block_product<Piece>(block, high, low, diagonal[0], diagonal[1]);
      split_block<Piece>(block, high, low);
    }
  }
  return x;
}

}  // namespace attentile::cuda::delta_kernels
