// Matrices held as the sum of two 16-bit pieces, which the tensor cores take one after the other.
#pragma once

#include "base/cuda/tile/register_tile.cuh"

namespace attentile::cuda::delta_kernels {

// `high` gets the rounded pair, and `low` what that rounding lost.
template <typename Piece>
ATTENTILE_DEVICE void split_pair(float first, float second, uint32_t& high, uint32_t& low) {
  high = pack_pair<Piece>(first, second);
  const float2 kept = unpack_pair<Piece>(high);
  low = pack_pair<Piece>(first - kept.x, second - kept.y);
}

// The same for a warp's block of 16 x 16, which is eight values or four words in each lane.
template <typename Piece>
ATTENTILE_DEVICE void split_block(const float* values, uint32_t* high, uint32_t* low) {
#pragma unroll
  for (int i = 0; i < 4; ++i) split_pair<Piece>(values[2 * i], values[2 * i + 1], high[i], low[i]);
}

template <typename Piece>
struct TwoPieces {
  Fragments<Piece, 64> high;
  Fragments<Piece, 64> low;

  ATTENTILE_DEVICE Accumulator<64> sum() const {
    Accumulator<64> result;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 large = unpack_pair<Piece>(high.words[i]);
      const float2 small = unpack_pair<Piece>(low.words[i]);
      result.values[2 * i] = large.x + small.x;
      result.values[2 * i + 1] = large.y + small.y;
    }
    return result;
  }
};

}  // namespace attentile::cuda::delta_kernels
