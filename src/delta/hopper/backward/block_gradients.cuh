// The gradients of a block of 16 features by 16 tokens, where each feature has a decay.
#pragma once

#include "delta/hopper/backward/block_decays.cuh"
#include "delta/hopper/backward/value_sums.cuh"

namespace attentile::cuda::delta_kernels::backward {

// Two quarters of a block of the scores' gradients, or of its transpose, from both pieces: those
// on its diagonal, or if `flip` is 1 the other two.
template <bool kTransposed>
ATTENTILE_DEVICE void load_quarters(SplitBlock& block, uint32_t pieces, int row_block,
                                    int column_block, int flip) {
  const unsigned lane = group_thread() % kWarpThreads;
  const int half = lane / 8 % 2;
  const int row = (kTransposed ? half ^ flip : half) * 8 + lane % 8;
  const int vector = 2 * column_block + (kTransposed ? half : half ^ flip);
  const uint32_t address = pieces + lane / 16 * kPanelBytes + row_block * 16 * kPanelRowBytes +
                           swizzled_offset(kChunkTokens, row, vector);
  uint32_t words[4];
  kTransposed ? load_transposed_matrices(words, address) : load_matrices(words, address);
  block.quarters[0][flip] = {words[0], words[2]};
  block.quarters[1][1 - flip] = {words[1], words[3]};
}

template <bool kTransposed>
ATTENTILE_DEVICE SplitBlock load_scores(uint32_t pieces, int row_block, int column_block) {
  SplitBlock block;
  load_quarters<kTransposed>(block, pieces, row_block, column_block, 0);
  load_quarters<kTransposed>(block, pieces, row_block, column_block, 1);
  return block;
}

// Turns each token's term into a sum: with kFromEnd that of its own and the later ones, and
// otherwise that of the earlier ones. `running` has the sums of the blocks already passed.
template <bool kFromEnd>
ATTENTILE_DEVICE void sum_along_tokens(Block& terms, float (&running)[kThreadRows]) {
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const int pair = kFromEnd ? 3 - n : n;
    float& first = terms.values[2 * pair];
    float& second = terms.values[2 * pair + 1];
    float total = first + second;
    float passed = running[pair % 2];
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
      const float other = __shfl_xor_sync(kWholeWarp, total, bit);
      if (((lane_index() & bit) == 0) == kFromEnd) passed += other;
      total += other;
    }
    running[pair % 2] += total;
    second = passed + (kFromEnd ? second : first);
    first = kFromEnd ? second + first : passed;
  }
}

// The gradients of one block. A pair's term for the decays is added at its later token and taken
// away at its earlier one, so that a sum from the end counts it for just the tokens between.
struct BlockGradients {
  Block q;
  Block k;
  Block decay_terms;

  // Adds the pairs of two different tokens of the block.
  ATTENTILE_DEVICE void add_own_pairs(const HeadWork& work, int block, const Block& queries,
                                      const Block& keys, const Block& token_decays) {
    SplitBlock of_queries;
    SplitBlock to_keys;
    SplitBlock lower;
    SplitBlock upper;
    BlockDecays<false> decays(token_decays);
    for_each_level([&]<int kLevel>() {
      if constexpr (kLevel == 0 || kLevel == 3) {
        load_quarters<false>(of_queries, work.scores(0, 0), block, block, kLevel / 3);
        load_quarters<true>(to_keys, work.scores(0, 0), block, block, kLevel / 3);
        load_quarters<false>(lower, work.scores(1, 0), block, block, kLevel / 3);
        load_quarters<true>(upper, work.scores(1, 0), block, block, kLevel / 3);
      }
      Block factors;
#pragma unroll
      for (int i = 0; i < 8; ++i) factors.values[i] = decays.factor<kLevel>(i);
      const Block scaled_queries = queries * factors;
      const Block scaled_keys = keys * factors;
      const SplitBlock x(scaled_queries);
      const SplitBlock y(scaled_keys);
      const uint32_t mask = level_mask<kLevel>();
      const auto masked = [&](Quarter a, Quarter b = {}) {
        return Quarter{(a.high | b.high) & mask, (a.low | b.low) & mask};
      };
      Block to_q = {};
      Block to_k = {};
#pragma unroll
      for (int own = 0; own < 2; ++own) {
        const int other = kLevel == 3 ? 1 - own : own;
        const Quarter top[] = {y.quarters[0][other], x.quarters[0][other]};
        const Quarter bottom[] = {y.quarters[1][other], x.quarters[1][other]};
        add_row_products(to_q.values + 4 * own, top, bottom,
                         {masked(of_queries.quarters[own][other]), Quarter{}});
        add_row_products(to_k.values + 4 * own, top, bottom,
                         {masked(lower.quarters[own][other], upper.quarters[own][other]),
                          masked(to_keys.quarters[own][other])});
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        q.values[i] += factors.values[i] * to_q.values[i];
        k.values[i] += factors.values[i] * to_k.values[i];
        const float sign = decays.is_later<kLevel>(i) ? 1 : -1;
        decay_terms.values[i] += sign * (scaled_queries.values[i] * to_q.values[i] +
                                         scaled_keys.values[i] * to_k.values[i]);
      }
      decays.join<kLevel>();
    });
  }

 private:
  // Which of this lane's two entries of a quarter are pairs of the level.
  template <int kLevel>
  static ATTENTILE_DEVICE uint32_t level_mask() {
    if constexpr (kLevel == 3) return ~0U;
    const int bits = lane_index() / 4 ^ thread_first_column();
    return (bits >> kLevel == 1 ? 0xffffU : 0) | ((bits ^ 1) >> kLevel == 1 ? 0xffff0000U : 0);
  }
};

}  // namespace attentile::cuda::delta_kernels::backward
