// What the key-major kernels' computing warps do to a tile of queries and its scores, whose rows
// are a warpgroup's 64 keys.
#pragma once

#include <cstdint>

#include "attention/hopper/key_major.cuh"

namespace attentile::cuda::hopper {

// A QueryBlock's entry for one of this thread's columns.
template <typename T>
ATTENTILE_DEVICE T entry(T (QueryBlock::*field)[QueryBlock::kQueries], const QueryBlock* blocks,
                         int column) {
  return column_entry(blocks[column / QueryBlock::kQueries].*field, column % QueryBlock::kQueries);
}

// The scores of one step, as one warpgroup sees them.
template <int kQueries>
struct KeyMajorScores {
  using Scores = Accumulator<kQueries>;

  const QueryHeader& header;
  const QueryBlock* blocks;
  int item;
  int first_key;

  ATTENTILE_DEVICE bool is_edge() const {
    const Range<int> plain = blocks[0].plain.intersect(blocks[kLastBlock].plain);
    return __any_sync(kWholeWarp,
                      !plain.covers(first_key, kGroupRows) | ((header.flags & kTileMasked) != 0));
  }

  // If kModified, modify() turns the scaled scores into logits.
  template <bool kModified, typename Modify>
  ATTENTILE_DEVICE void to_weights(Scores& scores, const KeyMajorInputs& inputs, bool edge,
                                   Modify modify) const {
    const float scale = inputs.modifiers.scale;
    float gain = scale * kLog2E;
    if (kModified || edge) {
      scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, scale); });
      gain = kLog2E;
      if constexpr (kModified) modify();
      if (edge) hide_keys(scores, inputs.geometry);
    }
    scores.for_each([&](float& score, int, int column) {
      score = fast_exp2(fmaf(score, gain, entry(&QueryBlock::shift, blocks, column)));
    });
  }

  // From dP to dS.
  ATTENTILE_DEVICE void differentiate(Scores& gradients, const Scores& weights) const {
    gradients.for_each([&](float& gradient, int r, int column) {
      gradient = weights.at(r, column) * (gradient - entry(&QueryBlock::delta, blocks, column));
    });
  }

  ATTENTILE_DEVICE bool has_blind_queries() const {
    return __any_sync(kWholeWarp, (blocks[0].blind | blocks[kLastBlock].blind) != 0);
  }

  // A query that sees no key may be padding that holds NaN, which a weight of zero would not
  // silence. So its rows of Q and dO, and its columns of S and dP, become zeros. A group
  // does not rely on the other one, which may write the same zeros.
  template <typename Tile>
  ATTENTILE_DEVICE void zero_blind_rows(int group, Tile& tile) const {
    constexpr int kShare = kQueries / kGroupWarps;
    const int first = fresh_thread_index() % kGroupThreads / kWarpThreads * kShare;
    tile.zero_rows({first, first + kShare}, [&](int row) {
      return (blocks[row / kBlockQueries].blind >> row % kBlockQueries & 1) != 0;
    });
    share_writes_in_group(group);
  }

  ATTENTILE_DEVICE void zero_blind_columns(Scores& scores) const {
    scores.for_each([&](float& score, int, int column) {
      const uint64_t blind = blocks[column / kBlockQueries].blind >> thread_first_column();
      if ((blind >> column % kBlockQueries & 1) != 0) score = 0;
    });
  }

 private:
  static constexpr int kBlockQueries = QueryBlock::kQueries;
  static constexpr int kLastBlock = kQueries / kBlockQueries - 1;

  // Also subtracts the references that could not be folded.
  ATTENTILE_DEVICE void hide_keys(Scores& logits, const Geometry& geometry) const {
    const int key = first_key + thread_row(0);
    logits.for_each([&](float& logit, int r, int column) {
      const bool visible = (key + 8 * r >= entry(&QueryBlock::key_begin, blocks, column)) &
                           (key + 8 * r < entry(&QueryBlock::key_end, blocks, column));
      logit -= entry(&QueryBlock::reference, blocks, column);
      logit = visible ? logit : -kInfinity;
    });
    if (__all_sync(kWholeWarp, (header.flags & kTileMasked) == 0)) return;
    // A warp's 16 keys lie in one word. Each lane fetches one query's, and the others ask it.
    uint32_t words[kQueries / kWarpThreads];
#pragma unroll
    for (int i = 0; i < kQueries / kWarpThreads; ++i) {
      words[i] = geometry.mask_word(item, header.head,
                                    header.first_query + i * kWarpThreads + lane_index(), key / 32);
    }
    uint32_t bits[2];
    logits.for_each([&](float& logit, int r, int column) {
      if (r == 0)
        bits[column % 2] =
            __shfl_sync(kWholeWarp, words[column / kWarpThreads], thread_first_column() + column) >>
            key % 32;
      if ((bits[column % 2] >> 8 * r & 1) == 0) logit = -kInfinity;
    });
  }
};

}  // namespace attentile::cuda::hopper
