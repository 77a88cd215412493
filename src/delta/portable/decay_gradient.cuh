// The gradient of the decays at a token: what all pairs of a key before it and a query or key from
// it on contribute. The states before and after the chunk count as such a key and query.
#pragma once

#include "delta/portable/decays.cuh"

namespace attentile::cuda::delta_kernels::portable {

// A pair adds to the term of its later token and subtracts from that of its earlier one, so it
// remains in the sum of the terms from any token between them on. The pairs with the state after
// the chunk have no later token, and their total is added to every sum instead.
struct DecayTerms {
  Tile terms{};
  Tile to_the_end{};  // its rows are summed

  struct Shared {
    alignas(16) float terms[kChunkTiles][kTileSize];
    alignas(16) float to_the_end[kChunkTiles][kTileSize];
  };

  // For each token of the warp and each column. It is also a block barrier.
  ATTENTILE_DEVICE Tile gradient(Shared& shared, int warp) const {
    Tile sums = terms;
    Tile total{};
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int first = value_at(0, slot);
      const int second = value_at(1, slot);
      sums[second] = sum_from_own_row(sums[second]);
      sums[first] =
          sum_from_own_row(sums[first]) + __shfl_sync(kWholeWarp, sums[second], lane_index() % 4);
      total[first] = warp_total(to_the_end[first] + to_the_end[second], kWarpThreads, 4);
    }
    store_features(shared.terms[warp], sums);
    store_features(shared.to_the_end[warp], total);
    __syncthreads();
    Tile others{};
#pragma unroll
    for (int tile = 0; tile < kChunkTiles; ++tile) {
      others = others + along_features(shared.to_the_end[tile]);
      if (tile > warp) others = others + along_features(shared.terms[tile]);
    }
    return sums + others;
  }

 private:
  // Over the eight lanes that have the same columns.
  ATTENTILE_DEVICE static float sum_from_own_row(float sum) {
#pragma unroll
    for (int distance = 4; distance < kWarpThreads; distance *= 2) {
      const float later = __shfl_down_sync(kWholeWarp, sum, distance);
      if (lane_index() + distance < kWarpThreads) sum += later;
    }
    return sum;
  }
};

}  // namespace attentile::cuda::delta_kernels::portable
