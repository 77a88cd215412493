// Reduces a warp's scores to a word of hits for each row, and shows the rows' owners those scores.
#pragma once

#include <cstdint>

#include "scores/gpu/row_keeper.cuh"

namespace attentile::cuda::scores_kernels {

// Which of this thread's scores, in one word of keys, are above their row's cutoff. Each byte is
// for eight keys, and has two bits for each of the thread's rows.
template <int kSlabs>
ATTENTILE_DEVICE uint32_t find_hits(WarpMatrix<kSlabs, kKeys>& scores, int first_key,
                                    const float (&cutoffs)[kSlabs * kThreadRows]) {
  // The bits are added up as floats, since the units that compare are also those for integers.
  // Beside 2^23, a float's low bits are the integer.
  float halves[2] = {0x1p23F, 0x1p23F};
#pragma unroll
  for (int bit = 0; bit < 32; ++bit) {
    const int row = bit / 2 % 4;
    if (row >= kSlabs * kThreadRows) continue;
    const float score = scores.at(row / 2, row % 2, first_key + bit / 8 * 8 + bit % 2);
    halves[bit / 16] = fmaf(score <= cutoffs[row] ? 0.0F : 1.0F, static_cast<float>(1 << bit % 16),
                            halves[bit / 16]);
  }
  return __byte_perm(__float_as_uint(halves[0]), __float_as_uint(halves[1]), 0x5410);
}

// Transposes those pairs of bits among four lanes, which leaves each with the row that it owns.
ATTENTILE_DEVICE uint32_t hits_of_owned_row(uint32_t hits) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = (fresh_thread_index() & distance) != 0;
    const uint32_t kept = (distance == 1 ? 0x33333333U : 0x0f0f0f0fU) ^ (upper ? ~0U : 0U);
    const uint32_t other = __shfl_xor_sync(kWholeWarp, hits, distance);
    const uint32_t moved = __funnelshift_l(other, other, upper ? 32 - 2 * distance : 2 * distance);
    hits = (hits & kept) | (moved & ~kept);
  }
  return hits;
}

// Only the vectors that hold one of the thread's hits.
template <int kSlabs>
ATTENTILE_DEVICE void share_scores(WarpMatrix<kSlabs, kKeys>& scores, int first_key, uint32_t hits,
                                   SharedScores<kSlabs>& shared) {
  const unsigned lane = fresh_lane();
#pragma unroll
  for (int key = 0; key < kWordKeys; key += 8) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const float* const own = &scores.at(slab, 0, first_key + key);
      if ((hits & 0xfU << (key + 4 * slab)) == 0) continue;
      shared.vectors[key / 8][slab][lane] = {own[0], own[1], own[2], own[3]};
    }
  }
  __syncwarp();
}

}  // namespace attentile::cuda::scores_kernels
