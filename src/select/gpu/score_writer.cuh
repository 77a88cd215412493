// The way from a tile of products to its queries' scores, for both families.
#pragma once

#include <cstdint>

#include "base/cuda/ptx/guarded_store.cuh"
#include "base/cuda/tile/register_tile.cuh"
#include "select/gpu/block_work.cuh"

namespace attentile::cuda::select_kernels {

inline constexpr int kRowLanes = 4;  // the threads that share a row of an Accumulator

// A thread holds two columns of every eight. They are given consecutive slots, so that it can add
// up a query's heads without asking another thread.
ATTENTILE_DEVICE int slot_of_column(int column, int tile_columns) {
  return column % 8 / 2 * (tile_columns / kRowLanes) + column / 8 * 2 + column % 2;
}

ATTENTILE_DEVICE int column_of_slot(int slot, int tile_columns) {
  const int own = tile_columns / kRowLanes;
  return slot % own / 2 * 8 + slot / own * 2 + slot % 2;
}

// An integer that orders as the scores do, with NaN last and both zeros alike. It is never 0.
ATTENTILE_DEVICE uint32_t rank_of(float score) {
  const int bits = __float_as_int(score + 0.0F);
  return score != score ? ~0U : bits ^ (bits >> 31 | 0x80000000U);
}

// Keeps the weights of a thread's columns, and writes the ranks of their queries' scores. With
// kGrouped, a query may have more slots than a tile.
template <int kColumns, bool kGrouped>
class ScoreWriter {
 public:
  // `weights` are the tile's, and `row` is the first of the thread's two in a tile of products.
  ATTENTILE_DEVICE ScoreWriter(const Scoring& scoring, const TileQueries& queries,
                               const float* weights, int row)
      : scoring_(scoring) {
    const int first_slot = lane_index() % kRowLanes * kSlots;
    const int query = (first_slot << scoring.slots.log2_tile_queries) / kColumns;
    queries_ = first_slot == query * scoring.slots.in_tile() ? queries.count - query : 0;
    const int64_t slab_row = queries.item * scoring.slab.queries + queries.first + query;
    ranks_ = scoring.ranks + slab_row * scoring.rank_pitch + row;
#pragma unroll
    for (int i = 0; i < kSlots / 4; ++i) {
      const float4 four = reinterpret_cast<const float4*>(weights + first_slot)[i];
      weights_[4 * i] = four.x, weights_[4 * i + 1] = four.y;
      weights_[4 * i + 2] = four.z, weights_[4 * i + 3] = four.w;
    }
  }

  // Calls run<kQuerySlots>() with what write() needs. All counts that take several threads share
  // one value.
  template <int kQuerySlots = selection::kLeastSlots, typename Run>
  ATTENTILE_DEVICE void with_query_slots(Run run) const {
    if constexpr (kQuerySlots <= kSlots) {
      if (scoring_.slots.count > kQuerySlots) return with_query_slots<2 * kQuerySlots>(run);
    }
    run.template operator()<kQuerySlots>();
  }

  // For a whole warp. It is free of branches, each of which would stall the warp for as long as a
  // dozen products take it.
  template <int kQuerySlots>
  ATTENTILE_DEVICE void write(const Accumulator<kColumns>& products, int first_key) const {
    constexpr int kSummed = kQuerySlots < kSlots ? kQuerySlots : kSlots;
    uint32_t* target = ranks_ + first_key;
#pragma unroll
    for (int query = 0; query < kSlots / kSummed; ++query, target += scoring_.rank_pitch) {
      uint32_t ranks[kThreadRows];
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        const float sum = sum_of<kSummed>(products, r, query * kSummed);
        ranks[r] = kQuerySlots > kSlots ? across_lanes(sum, target + 8 * r) : rank_of(sum);
      }
      store_word(target, ranks[0], query < queries_);
      store_word(target + 8, ranks[1], query < queries_);
    }
  }

 private:
  static constexpr int kSlots = kColumns / kRowLanes;

  template <int kSummed>
  ATTENTILE_DEVICE float sum_of(const Accumulator<kColumns>& products, int r, int first) const {
    if constexpr (kSummed > 16) {
      return sum_of<kSummed / 2>(products, r, first) +
             sum_of<kSummed / 2>(products, r, first + kSummed / 2);
    } else {
      float sum = 0;
#pragma unroll
      for (int slot = first; slot < first + kSummed; ++slot) {
        sum = fmaf(weights_[slot], max_or_nan(products.at(r, slot / 2 * 8 + slot % 2), 0), sum);
      }
      return sum;
    }
  }

  // Until a query's last group of heads, the workspace holds its scores and not their ranks.
  ATTENTILE_DEVICE uint32_t across_lanes(float sum, const uint32_t* earlier) const {
    const int slots = scoring_.slots.count;
    sum += __shfl_xor_sync(kWholeWarp, sum, 1);
    const float other_half = __shfl_xor_sync(kWholeWarp, sum, 2);
    if (slots > 2 * kSlots) sum += other_half;
    if constexpr (kGrouped) {
      if (scoring_.group > 0 && queries_ > 0) sum += __uint_as_float(*earlier);
      if ((scoring_.group + 1) * kColumns < slots) return __float_as_uint(sum);
    }
    return rank_of(sum);
  }

  const Scoring& scoring_;
  float weights_[kSlots];
  uint32_t* ranks_;
  int queries_;  // how many this thread writes, at most
};

}  // namespace attentile::cuda::select_kernels
