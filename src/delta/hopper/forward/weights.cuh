// The steps from a chunk's scores to its weights that both kinds of decay share.
//
// With P the queries' scores and X the transposed inverse, to_outputs is X P^T and to_state is X K,
// with scaled rows. When keys repeat, the terms of these products cancel. Their factors therefore
// have two pieces, and only the results are rounded.
#pragma once

#include "base/cuda/ptx/reciprocal_root.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "delta/hopper/forward/parameters.cuh"

namespace attentile::cuda::delta_kernels::forward {

// Where this lane points when its warp moves its own rows of one block of a tile.
ATTENTILE_DEVICE uint32_t block_address(uint32_t tile, int block, Place place) {
  const int first = swizzled_offset(kChunkTokens, place.lane % kBlockSide, place.lane / kBlockSide);
  return tile + place.warp * kBlockSide * kPanelRowBytes + block / 4 * sizeof(SquareTile) +
         (first ^ (block % 4 * 32));
}

// A sum of squares that overflowed gives NaN, and so reaches the exact route.
ATTENTILE_DEVICE float reciprocal_norm(float squares) {
  constexpr auto kEpsilon = static_cast<float>(DeltaProblem::kNormEpsilon);
  return fmaf(squares, 0, fast_reciprocal_root(squares + kEpsilon));
}

// This warp's rows of a tile.
template <typename Element, int kFeatures>
ATTENTILE_DEVICE Fragments<Element, kFeatures> load_rows(
    const SharedTile<kChunkTokens, kFeatures>& tile, Place place) {
  Fragments<Element, kFeatures> rows;
#pragma unroll
  for (int block = 0; block < kFeatures / kBlockSide; ++block)
    load_matrices(rows.words + 4 * block, block_address(tile.address(), block, place));
  return rows;
}

// This thread's part of its rows' sums of squares.
template <typename Element, int kFeatures>
ATTENTILE_DEVICE void add_squares(RowNumbers& squares, const Fragments<Element, kFeatures>& rows) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kFeatures / 4; ++i) {
    const float2 pair = unpack_pair<Element>(rows.words[i]);
    sums[i % 4] = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, sums[i % 4]));
  }
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) squares[r] = sums[r] + sums[r + 2];
}

// Turns those parts into reciprocal norms.
ATTENTILE_DEVICE void finish_norms(RowNumbers& squares) {
  for (float& own : squares) own = reciprocal_norm(row_total(own));
}

// Zeroes this warp's rows from `count` on. They belong to the next sequence, and may hold anything.
template <int kFeatures>
ATTENTILE_DEVICE void clear_other_tokens(ChunkRows<kFeatures>& rows, int count, Place place) {
#pragma unroll 1
  for (int first = 0; first < kBlockSide; first += 4) {
    const int row = place.warp * kBlockSide + first + place.lane / 8;
    const int offset = row * kPanelRowBytes + place.lane % 8 * sizeof(uint4);
#pragma unroll
    for (int panel = 0; panel < kFeatures / kPanelColumns; ++panel) {
      if (row >= count) *reinterpret_cast<uint4*>(rows.q.panels[panel] + offset) = {};
      if (row >= count) *reinterpret_cast<uint4*>(rows.k.panels[panel] + offset) = {};
    }
  }
  __syncwarp();
}

// The reciprocal norms of this thread's two tokens. The L2 norm never touches q and k themselves,
// whose rounding would change a repeated key's length, and with it the whole recurrence.
struct TokenNorms {
  RowNumbers query = {1, 1};
  RowNumbers key = {1, 1};

  // Without the correction, the matrix to invert is the identity.
  template <typename Element>
  ATTENTILE_DEVICE void share_key_scores(InverseScratch& scratch, const Square& key_scores,
                                         const RowNumbers& beta, const Call& call,
                                         Place place) const {
    RowNumbers factors;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r)
      factors[r] = call.corrects ? beta[r] * key[r] * key[r] : 0;
    share_blocks<Element>(scratch, key_scores, factors, place);
  }

  // Stores the norms, times `factors`, for the products with the state.
  template <int kFeatures>
  ATTENTILE_DEVICE void store(Weights<kFeatures>& weights, const RowNumbers& factors,
                              const Call& call, Place place) const {
    if (place.first_column() != 0) return;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      weights.query_factors[place.row(r)] = query[r] * factors[r];
      weights.key_factors[place.row(r)] = call.corrects ? key[r] * factors[r] : 0;
    }
  }
};

// Leaves the two pieces of P, the lower triangle of diag(factors) scores, in the weights' tiles.
template <typename Element, int kFeatures>
ATTENTILE_DEVICE void store_scores(Weights<kFeatures>& weights, const Square& scores,
                                   const RowNumbers& factors, Place place) {
  const int past_diagonal = place.first_column() - place.lane / 4;
#pragma unroll
  for (int block = 0; block < kGroupWarps; ++block) {
    uint32_t high[4] = {};
    uint32_t low[4] = {};
    if (block == 0 || block <= place.warp) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int r = i / 2 % 2;
        const bool above = i / 4 > r || (i / 4 == r && past_diagonal + i % 2 > 0);
        values[i] = block == place.warp && above ? 0 : factors[r] * scores.values[8 * block + i];
      }
      split_block<Element>(values, high, low);
    }
    store_matrices(block_address(weights.to_outputs.address(), block, place), high);
    store_matrices(block_address(weights.to_state[0].address(), block, place), low);
  }
}

// Starts result = x (high + low), where `low` may be absent.
template <typename Element, typename Operand, typename... Low>
ATTENTILE_DEVICE void start_weights(Square& result, TwoPieces<Element>& x, Operand high,
                                    Low... low) {
  result.clear();  // left unset, it would hold its registers all the way round the caller's loop
  x.high.pin_all();
  x.low.pin_all();
  wgmma_fence();
  const auto multiply = [&](const Fragments<Element, kChunkTokens>& a, Operand b, bool adds) {
#pragma unroll
    for (int step = 0; step < Operand::kSteps; ++step) {
      Wgmma<kChunkTokens>::from_registers<Element, Operand::kTransposed>(
          result.values, a.words + 4 * step, b.descriptor(step), adds || step > 0);
    }
  };
  multiply(x.low, high, false);
  (multiply(x.high, low, true), ...);
  multiply(x.high, high, true);
  wgmma_commit();
}

// Starts X P^T, once all warps have stored their scores.
template <typename Element, int kFeatures>
ATTENTILE_DEVICE void start_output_weights(Square& result, TwoPieces<Element>& x,
                                           const Weights<kFeatures>& weights, int group) {
  share_writes_in_group(group);
  start_weights(result, x, weights.to_outputs.over_columns(), weights.to_state[0].over_columns());
}

// Afterwards no warp reads P, so the weights may replace it.
ATTENTILE_DEVICE void finish_output_weights(Square& result, int group) {
  result.finish();
  named_barrier_sync(1 + group, kGroupThreads);
}

template <typename Element>
ATTENTILE_DEVICE void store_scaled(SquareTile& tile, const Square& product,
                                   const RowNumbers& factors, Place place) {
#pragma unroll
  for (int block = 0; block < kGroupWarps; ++block) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* const pair = product.values + 8 * block + 2 * i;
      words[i] = pack_pair<Element>(factors[i % 2] * pair[0], factors[i % 2] * pair[1]);
    }
    store_matrices(block_address(tile.address(), block, place), words);
  }
}

// `keys` are the pieces of K.
template <typename Element, int kFeatures, typename... Pieces>
ATTENTILE_DEVICE void store_state_weights(Weights<kFeatures>& weights, TwoPieces<Element>& x,
                                          const RowNumbers& factors, Place place,
                                          const Pieces&... keys) {
#pragma unroll
  for (int panel = 0; panel < kFeatures / kPanelColumns; ++panel) {
    Square product;
    start_weights(product, x, keys.over_rows(panel)...);
    product.finish();
    store_scaled<Element>(weights.to_state[panel], product, factors, place);
  }
}

}  // namespace attentile::cuda::delta_kernels::forward
