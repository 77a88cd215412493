// What both families' scoring kernels share: a block's work, and the way from a tile of products to
// its queries' scores.
#pragma once

#include <cstdint>

#include "base/cuda/tile/register_tile.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "select/gpu/launches.hpp"

namespace attentile::cuda::select_kernels {

inline constexpr int kRowLanes = 4;  // the threads that share a row of an Accumulator

// A thread holds two columns of every eight. They are given consecutive slots, so that it can add
// up a query's heads without asking another thread.
ATTENTILE_DEVICE int column_of_slot(int slot, int tile_columns) {
  const int own = tile_columns / kRowLanes;
  return slot % own / 2 * 8 + slot / own * 2 + slot % 2;
}

// An integer that orders as the scores do, with NaN last and both zeros alike. It is never 0.
ATTENTILE_DEVICE uint32_t rank_of(float score) {
  const int bits = __float_as_int(score + 0.0F);
  return score != score ? ~0U : bits ^ (bits >> 31 | 0x80000000U);
}

// One tile of heads against a share of the keys that its queries need.
struct BlockWork {
  int item;         // of the slab
  int first_query;  // likewise
  int queries;
  int matrix;  // the index of its heads among the tiles of Scoring::heads
  Range<int> key_tiles;

  // For a whole warp. The last queries come first, since under `causal` they see the most, and
  // blocks that run together read the same keys.
  ATTENTILE_DEVICE BlockWork(const Scoring& scoring, int tile_keys) {
    const selection::Slab& slab = scoring.slab;
    const int tiles = slab.tiles(scoring.slots);
    const int block = blockIdx.x;
    const int tile = tiles - 1 - block % tiles;
    const int split = block / tiles % scoring.splits;
    item = block / tiles / scoring.splits;
    first_query = tile * scoring.slots.tile_queries();
    queries = smaller(scoring.slots.tile_queries(), slab.queries - first_query);
    matrix = (item * tiles + tile) * scoring.slots.groups() + scoring.group;

    Range<int> keys;
#pragma unroll 1
    for (int query = lane_index(); query < queries; query += kWarpThreads) {
      const Range<int> own =
          scoring.problem.scored(slab.first_item + item, slab.first_query + first_query + query);
      keys = keys.bounding_range(
          Range<int>{own.begin - slab.first_key, own.end - slab.first_key}.intersect(
              {0, slab.keys}));
    }
    keys = warp_bounding_range(keys);
    const int first = keys.begin / tile_keys;
    const int count = ceil_div(keys.end, tile_keys) - first;
    const int share = ceil_div(count, scoring.splits);
    key_tiles = {first + split * share, first + smaller((split + 1) * share, count)};
  }
};

// Keeps the weights of a thread's columns, and writes the ranks of their queries' scores.
template <int kColumns>
class ScoreWriter {
 public:
  // `row` is the first of the thread's two in a tile of products.
  ATTENTILE_DEVICE ScoreWriter(const Scoring& scoring, const BlockWork& work, int row)
      : scoring_(scoring) {
    const int first_slot = lane_index() % kRowLanes * kSlots;
    const int query = first_slot / scoring.slots.in_tile();
    queries_ = first_slot % scoring.slots.in_tile() == 0 ? work.queries - query : 0;
    const int64_t slab_row = work.item * scoring.slab.queries + work.first_query + query;
    ranks_ = scoring.ranks + slab_row * scoring.rank_pitch + row;
    const auto* const weights =
        reinterpret_cast<const float4*>(scoring.weights + work.matrix * kColumns + first_slot);
#pragma unroll
    for (int i = 0; i < kSlots / kLeast; ++i) weights_[i] = weights[i];
  }

  // For a whole warp.
  ATTENTILE_DEVICE void write(const Accumulator<kColumns>& products, int first_key) const {
    float sums[kSlots / kLeast][kThreadRows];
#pragma unroll
    for (int i = 0; i < kSlots / kLeast; ++i) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        const auto relu = [&](int column) {
          return max_or_nan(products.at(r, 16 * i + column), 0);
        };
        const float4 w = weights_[i];
        sums[i][r] = fmaf(w.w, relu(9), fmaf(w.z, relu(8), fmaf(w.y, relu(1), w.x * relu(0))));
      }
    }
    add_up<kLeast>(sums, ranks_ + first_key);
  }

 private:
  static constexpr int kSlots = kColumns / kRowLanes;
  static constexpr int kLeast = selection::kLeastSlots;
  static_assert(kLeast == 4);

  // Each of the sums covers kSummed slots. Neighbours are added until each covers a query.
  template <int kSummed>
  ATTENTILE_DEVICE void add_up(float (*sums)[kThreadRows], uint32_t* target) const {
    if constexpr (kSummed == kSlots) {
      add_across_lanes(sums[0], target);
    } else if (scoring_.slots.count == kSummed) {
#pragma unroll
      for (int query = 0; query < kSlots / kSummed; ++query, target += scoring_.rank_pitch) {
        if (query >= queries_) continue;
        target[0] = rank_of(sums[query][0]);
        target[8] = rank_of(sums[query][1]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSlots / kSummed / 2; ++i) {
        for (int r = 0; r < kThreadRows; ++r) sums[i][r] = sums[2 * i][r] + sums[2 * i + 1][r];
      }
      add_up<2 * kSummed>(sums, target);
    }
  }

  // Until a query's last group of heads, the workspace holds its scores and not their ranks.
  ATTENTILE_DEVICE void add_across_lanes(const float* sums, uint32_t* target) const {
    const int slots = scoring_.slots.count;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      float sum = sums[r];
      if (slots > kSlots) sum += __shfl_xor_sync(kWholeWarp, sum, 1);
      if (slots > 2 * kSlots) sum += __shfl_xor_sync(kWholeWarp, sum, 2);
      if (queries_ <= 0) continue;
      if (scoring_.group > 0) sum += __uint_as_float(target[8 * r]);
      target[8 * r] = (scoring_.group + 1) * kColumns < slots ? __float_as_uint(sum) : rank_of(sum);
    }
  }

  const Scoring& scoring_;
  float4 weights_[kSlots / kLeast];
  uint32_t* ranks_;
  int queries_;  // how many this thread writes, at most
};

}  // namespace attentile::cuda::select_kernels
