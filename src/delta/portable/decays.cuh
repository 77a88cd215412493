// The factors of a chunk's tokens, and the decays between them. Logarithms are to base 2.
#pragma once

#include "base/cuda/tile/numbers.cuh"
#include "base/cuda/tile/prefix_sum.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "delta/portable/chunk_rows.cuh"
#include "delta/portable/launches.hpp"

namespace attentile::cuda::delta_kernels::portable {

// The share of a block of four warps: one chunk of one value head. A warp owns 16 tokens.
struct ChunkTask {
  int number;
  int head;
  Chunk chunk;

  // The heads of a chunk are neighbours, so that those of a group find q and k in the cache.
  ATTENTILE_DEVICE ChunkTask(const Call& call, int first_head, int heads)
      : number(blockIdx.x / heads),
        head(first_head + blockIdx.x % heads),
        chunk(call.chunk(number)) {}

  template <typename Element>
  ATTENTILE_DEVICE ChunkRows<Element> key_rows(const Call& call, const Rows& tensor,
                                               int first_row) const {
    return {tensor, chunk, head / call.group, call.key_features, first_row};
  }

  ATTENTILE_DEVICE int64_t gate_offset(const Numbers& gate, int token) const {
    return gate.offset(chunk.item, head, chunk.first + token);
  }

  ATTENTILE_DEVICE float gate(const Numbers& numbers, int token, float absent) const {
    if (token >= chunk.count) return 0;
    return numbers.present() ? read_number(numbers, gate_offset(numbers, token)) : absent;
  }
};

// The decay of a smaller logarithm is 0.
inline constexpr float kLeastLog = -128;

// In shared memory. q and k are multiplied as they are, and these factors applied to the products:
// a normalised key, once rounded, has a length whose error compounds if the key repeats.
struct alignas(16) TokenFactors {
  float betas[kChunkTokens];
  float queries[kChunkTokens];  // the scale, and the L2 norm's factor
  float keys[kChunkTokens];
  float logs[kChunkTokens];  // of log_decay
  // Their running sums, in two parts, so that a difference is accurate after a strong decay too.
  float2 sums[kChunkTokens];

  // A block barrier must follow.
  template <typename Element>
  ATTENTILE_DEVICE void find(const Launch& launch, const ChunkTask& task, Watch& watch) {
    const Call& call = launch.call;
    const int warp = warp_index();
    const auto q = task.key_rows<Element>(call, call.q, warp * kTileSize);
    const auto k = task.key_rows<Element>(call, call.k, warp * kTileSize);
    q.prefetch();
    k.prefetch();
    if (warp == 0) sum_logs(call, task, watch);
    if (const int token = threadIdx.x - kChunkTokens; token >= 0) {
      betas[token] = task.gate(call.beta, token, 1);
    }

    float squares[4] = {};  // of q's two halves, and of k's
#pragma unroll 4
    for (int step = 0; step < (call.l2_norm ? launch.plan.key_steps : 0); ++step) {
      const Tile both[] = {q.load(step).values(), k.load(step).values()};
#pragma unroll
      for (int i = 0; i < 2 * kTileValues; ++i) {
        const float value = both[i / kTileValues][i % kTileValues];
        squares[i / kTileValues * 2 + half_of(i)] += value * value;
      }
    }
    const int which = lane_index() % 4;
    float own = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float total = warp_total(squares[i], 4);
      if (i == which) own = total;
    }
    watch.add(own);
    const float factor =
        call.l2_norm ? 1 / sqrtf(own + static_cast<float>(DeltaProblem::kNormEpsilon)) : 1;
    const int token = warp * kTileSize + row_of(which % 2 * 2);
    (which < 2 ? queries : keys)[token] = which < 2 ? factor * call.scale : factor;
  }

  // Of the tokens after `earlier`, up to and with `later`.
  ATTENTILE_DEVICE float decay_between(int earlier, int later) const {
    return fast_exp2((sums[later].x - sums[earlier].x) + (sums[later].y - sums[earlier].y));
  }

  // For the rows of a tile: from the chunk's start, and to its end.
  ATTENTILE_DEVICE Tile decays_in(int tile) const {
    return tile_of([&](int i) { return fast_exp2(sums[tile * kTileSize + row_of(i)].x); });
  }
  ATTENTILE_DEVICE Tile decays_out(int tile) const {
    return tile_of(
        [&](int i) { return decay_between(tile * kTileSize + row_of(i), kChunkTokens - 1); });
  }

  // For a tile of the chunk's square. Above the diagonal they mean nothing.
  ATTENTILE_DEVICE Tile decays_of_pairs(int row_tile, int column_tile) const {
    return tile_of([&](int i) {
      return decay_between(column_tile * kTileSize + column_of(i),
                           row_tile * kTileSize + row_of(i));
    });
  }

 private:
  ATTENTILE_DEVICE void sum_logs(const Call& call, const ChunkTask& task, Watch& watch) {
    const int first = 2 * lane_index();
    float own[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float given = task.gate(call.log_decay, first + i, 0);
      watch.fail_if(!(given <= 0));
      logs[first + i] = own[i] = fmaxf(given * kLog2E, kLeastLog);
    }
    double sum = warp_running_sum(double{own[0]} + double{own[1]});
#pragma unroll
    for (int i = 1; i >= 0; sum -= own[i--]) {
      const auto high = static_cast<float>(sum);
      sums[first + i] = {high, static_cast<float>(sum - high)};
    }
  }
};

// Both decays of a tile's tokens, for one step of features.
template <typename Element>
ATTENTILE_DEVICE Tile feature_logs(const Call& call, const ChunkTask& task,
                                   const TokenFactors& factors, int tile, int step, Watch& watch) {
  const Tile given = with_decay_rows<Element>(call, call.feature_log_decay, task.chunk, task.head,
                                              tile * kTileSize,
                                              [&](auto rows) { return rows.load(step).values(); });
  float most = 0;
#pragma unroll
  for (int i = 0; i < kTileValues; ++i) most = max_or_nan(most, given[i]);
  watch.fail_if(most != 0);
  return given * kLog2E + down_rows(factors.logs + tile * kTileSize);
}

ATTENTILE_DEVICE Tile exponentials(const Tile& logs) {
  return tile_of([&](int i) { return fast_exp2(logs[i]); });
}

// With a decay for each feature, the decay between two tokens must be split into one factor for
// each, and neither may exceed 1. So a tile's tokens are taken in runs of 1, 2, 4 and 8, which are
// the levels. A pair belongs to the level at which its tokens lie in the two runs that are merged
// next, and is split between those runs. Logarithms are only ever added, so none cancels.
struct Runs {
  static constexpr int kLevels = 4;

  Tile in;     // from the start of a token's run, with its own decay
  Tile out;    // from after the token to the end of its run
  Tile total;  // of its run

  ATTENTILE_DEVICE explicit Runs(const Tile& logs) : in(logs), out{}, total(logs) {}

  ATTENTILE_DEVICE static bool is_later(int value, int level) {
    return (row_of(value) >> level & 1) != 0;
  }

  // Whether a row and a column are a pair of this level, in either order.
  ATTENTILE_DEVICE static bool pairs(int value, int level) {
    return (row_of(value) ^ column_of(value)) >> level == 1;
  }

  ATTENTILE_DEVICE Tile factors(int level) const {
    return tile_of([&](int i) { return fast_exp2(is_later(i, level) ? in[i] : out[i]); });
  }

  ATTENTILE_DEVICE void merge(int level) {
    Tile other = tile_of([&](int i) { return total[i ^ 2]; });
    if (level < kLevels - 1) {
      other = tile_of([&](int i) { return __shfl_xor_sync(kWholeWarp, total[i], 4 << level); });
    }
#pragma unroll
    for (int i = 0; i < kTileValues; ++i) {
      if (is_later(i, level)) in[i] += other[i];
      if (!is_later(i, level)) out[i] += other[i];
    }
    total = total + other;
  }
};

}  // namespace attentile::cuda::delta_kernels::portable
