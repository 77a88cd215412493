// The scores among the tokens of a chunk: of each query, and of each key, with the earlier keys.
#pragma once

#include "delta/portable/decays.cuh"

namespace attentile::cuda::delta_kernels::portable {

// A warp's rows of the two squares, without the tokens' factors. Tile n lies n tiles to the left of
// the diagonal. With a decay for each feature they include the decays.
struct ChunkScores {
  Tile queries[kChunkTiles] = {};
  Tile keys[kChunkTiles] = {};
};

// What the warps tell each other in a step. Taking turns with two of these saves a barrier.
template <typename Element>
struct alignas(16) ScoreExchange {
  std::byte keys[kChunkTiles * Format<Element>::Fine::kBytes];  // decayed to their tile's end
  float decays[kChunkTiles][kTileSize];                         // of whole tiles
};

// On its way it writes the reads of the chunk's record.
template <typename Element, bool kPerFeature>
class ChunkScorer {
  using Plain = typename Format<Element>::Plain;
  // Keys that have decayed are no longer exact in the plain pieces.
  using Keys = std::conditional_t<kPerFeature, typename Format<Element>::Fine, Plain>;

 public:
  ATTENTILE_DEVICE static ChunkScores run(const Launch& launch, const ChunkTask& task,
                                          const TokenFactors& factors,
                                          ScoreExchange<Element> (&turns)[2], Watch& watch) {
    const Call& call = launch.call;
    const int warp = warp_index();
    const auto q_rows = task.key_rows<Element>(call, call.q, warp * kTileSize);
    const auto k_rows = task.key_rows<Element>(call, call.k, warp * kTileSize);
    Tile query_factors = down_rows(factors.queries + warp * kTileSize);
    Tile key_factors = down_rows(factors.keys + warp * kTileSize) * (call.corrects ? -1.0F : 0.0F);
    if constexpr (!kPerFeature) {
      query_factors = query_factors * factors.decays_in(warp);
      key_factors = key_factors * factors.decays_in(warp);
    }

    ChunkScores scores;
    float diagonal[2] = {};
    std::byte* reads = launch.record(task.head, task.number);
    StoredTile<Element> next_q = q_rows.load(0);
    StoredTile<Element> next_k = k_rows.load(0);
#pragma unroll 1
    for (int step = 0; step < launch.plan.key_steps; ++step) {
      Tile q = next_q.values();
      Tile k = next_k.values();
      Plain left_q = next_q.pieces();
      Keys left_k;
      if constexpr (!kPerFeature) left_k = next_k.pieces();
      ScoreExchange<Element>& turn = turns[step % 2];
      if constexpr (kPerFeature) {
#pragma unroll
        for (int i = 0; i < kTileValues; ++i) diagonal[half_of(i)] += q[i] * k[i];
        Runs runs(feature_logs<Element>(call, task, factors, warp, step, watch));
        add_own_tile(scores, q, k, runs);
        Keys(k * exponentials(runs.out)).store_quarters(turn.keys, warp);
        store_features(turn.decays[warp], exponentials(runs.total));
        q = q * exponentials(runs.in);
        k = k * exponentials(runs.in);
      } else {
        left_k.store_quarters(turn.keys, warp);
      }
      next_q = q_rows.load(step + 1);
      next_k = k_rows.load(step + 1);
      __syncthreads();
#pragma unroll
      for (int n = kPerFeature ? 1 : 0; n < kChunkTiles; ++n) {
        if (n > warp) break;
        const Keys earlier = Keys::template load_quarters<Side::right>(turn.keys, warp - n);
        if constexpr (kPerFeature) {
          left_q = Plain(q);
          left_k = Keys(k);
          q = q * along_features(turn.decays[warp - n]);
          k = k * along_features(turn.decays[warp - n]);
        }
        add_product(scores.queries[n], left_q, earlier);
        add_product(scores.keys[n], left_k, earlier);
      }
      Plain(k * key_factors).store_quarters(reads, warp);
      Plain(q * query_factors).store_quarters(reads, kChunkTiles + warp);
      reads += Format<Element>::kReadStepBytes;
    }

    if constexpr (kPerFeature) {
      const float totals[] = {warp_total(diagonal[0], 4), warp_total(diagonal[1], 4)};
#pragma unroll
      for (int i = 0; i < kTileValues; ++i) {
        if (row_of(i) == column_of(i)) scores.queries[0][i] = totals[half_of(i)];
      }
    }
    return scores;
  }

 private:
  // Leaves one run of the whole tile.
  ATTENTILE_DEVICE static void add_own_tile(ChunkScores& scores, const Tile& q, const Tile& k,
                                            Runs& runs) {
#pragma unroll
    for (int level = 0; level < Runs::kLevels; ++level) {
      const Tile decays = runs.factors(level);
      const Keys keys(k * decays);
      Tile of_queries = scores.queries[0];
      Tile of_keys = scores.keys[0];
      add_product(of_queries, Plain(q * decays), keys);
      add_product(of_keys, keys, keys);
#pragma unroll
      for (int i = 0; i < kTileValues; ++i) {
        // Of the other values, some lie above the diagonal, and the rest in other levels.
        const bool below_diagonal = i / 2 == 1;
        if (i / 2 == 2 || below_diagonal != (level == Runs::kLevels - 1)) continue;
        if (!Runs::pairs(i, level)) continue;
        scores.queries[0][i] = of_queries[i];
        scores.keys[0][i] = of_keys[i];
      }
      runs.merge(level);
    }
  }
};

}  // namespace attentile::cuda::delta_kernels::portable
