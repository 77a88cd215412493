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

  static ATTENTILE_DEVICE Range<int> plain_keys(const QueryBlock* blocks) {
    return blocks[0].plain.intersect(blocks[kLastBlock].plain);
  }

  ATTENTILE_DEVICE bool is_edge(Range<int> plain, int flags) const {
    return __any_sync(kWholeWarp,
                      !plain.covers(first_key, kGroupRows) | ((flags & kTileMasked) != 0));
  }

  ATTENTILE_DEVICE bool is_edge() const { return is_edge(plain_keys(blocks), header.flags); }

  // If kModified, modify() turns the scaled scores into logits.
  template <bool kModified, typename Modify>
  ATTENTILE_DEVICE void to_weights(Scores& scores, const KeyMajorInputs& inputs, bool edge,
                                   Modify modify) const {
    const float scale = inputs.modifiers.scale;
    float gain = scale * kLog2E;
    if (kModified || edge) {
      scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, scale); });
      gain = kLog2E;
      if constexpr (kModified) {
        expose_overflow(scores, inputs.modifiers);
        modify();
      }
      if (edge) hide_keys(scores, inputs.geometry, blocks);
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

  template <typename Element>
  ATTENTILE_DEVICE void zero_blind_columns(Fragments<Element, kQueries>& scores) const {
#pragma unroll
    for (int i = 0; i < kQueries / 4; ++i) {
      const int column = i / kThreadRows * 8;
      const auto blind = static_cast<uint32_t>(blocks[column / kBlockQueries].blind >>
                                               thread_first_column() >> column % kBlockQueries);
      scores.words[i] &= ((blind & 1) != 0 ? 0 : 0xffffU) | ((blind & 2) != 0 ? 0 : 0xffff0000U);
    }
  }

  // Also subtracts the references that could not be folded. `ranges` are the same blocks, or
  // another copy of them.
  ATTENTILE_DEVICE void hide_keys(Scores& logits, const Geometry& geometry,
                                  const QueryBlock* ranges) const {
    const unsigned lane = fresh_thread_index() % kWarpThreads;
    uint32_t words[kLastBlock + 1];
    bool unfolded = false;
#pragma unroll
    for (int block = 0; block <= kLastBlock; ++block) {
      words[block] = shown_keys(geometry, ranges[block], block * kBlockQueries, lane);
      const float2 references = reinterpret_cast<const float2*>(blocks[block].reference)[lane];
      unfolded |= (references.x != 0) | (references.y != 0);
    }
    if (__any_sync(kWholeWarp, unfolded)) [[unlikely]] {
      logits.for_each([&](float& logit, int, int column) {
        logit -= entry(&QueryBlock::reference, blocks, column);
      });
    }
#pragma unroll
    for (int block = 0; block <= kLastBlock; ++block) {
      // This thread's scores side by side, since bits turn into predicates a byte at a time.
      uint32_t shown = 0;
#pragma unroll
      for (int i = 0; i < kBlockQueries / 8; ++i) {
        const uint32_t all = __shfl_sync(kWholeWarp, words[block], 4 * i + lane % 4);
        shown |= (all >> lane / 4 & 0x01010101U) << i;
      }
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) {
        if ((shown & 1U << bit) == 0)
          logits.at(bit / 8 % 2, block * kBlockQueries + bit % 8 * 8 + bit / 16) = -kInfinity;
      }
    }
  }

 private:
  static constexpr int kBlockQueries = QueryBlock::kQueries;
  static constexpr int kLastBlock = kQueries / kBlockQueries - 1;

  // Which of the warp's 16 keys two neighbouring queries of a block see, in one half-word each.
  // Each lane works this out for one pair, and the others ask it.
  ATTENTILE_DEVICE uint32_t shown_keys(const Geometry& geometry, const QueryBlock& block,
                                       int first_column, unsigned pair) const {
    constexpr int kWarpKeys = kGroupRows / kGroupWarps;
    const int key = first_key + fresh_thread_index() % kGroupThreads / kWarpThreads * kWarpKeys;
    const auto before = [&](int end) { return (1U << clamped(end - key, 0, kWarpKeys)) - 1; };
    const int2 begins = reinterpret_cast<const int2*>(block.key_begin)[pair];
    const int2 ends = reinterpret_cast<const int2*>(block.key_end)[pair];
    uint32_t shown[2] = {before(ends.x) & ~before(begins.x), before(ends.y) & ~before(begins.y)};
    if ((header.flags & kTileMasked) != 0) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int query = header.first_query + first_column + 2 * pair + i;
        shown[i] &= geometry.mask_word(item, header.head, query, key / 32) >> key % 32;
      }
    }
    return shown[0] | shown[1] << kWarpKeys;
  }
};

}  // namespace attentile::cuda::hopper
