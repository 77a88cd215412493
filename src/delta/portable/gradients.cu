// The gradients of q, k, beta and the decays, chunk by chunk, from the traces of the sweeps.
//
// With U the updates, the scores have the gradients dP = dO U^T and dA = -dV U^T. A query gets
// dO S^T + dP K. A key gets -dV S^T + dA K where it reads the state, and U dS'^T + dP^T Q + dA^T K
// where it writes. Every term has the decay between its two ends.
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "delta/portable/decay_gradient.cuh"
#include "delta/portable/trace_products.cuh"

namespace attentile::cuda::delta_kernels::portable {
namespace {

template <typename Element, bool kPerFeature>
class ChunkGradients {
  using Plain = typename Format<Element>::Plain;
  using Fine = typename Format<Element>::Fine;
  using Decayed = std::conditional_t<kPerFeature, Fine, Plain>;  // as in chunk_scores.cuh
  static constexpr int kTogether = Format<Element>::kStepsTogether;

  // The last two have decayed from their tile's start, and the first to its end.
  enum Published { kWritingKeys, kQueries, kReadingKeys };
  static constexpr int kPublished = kPerFeature ? 3 : 2;

 public:
  struct Shared {
    TokenFactors factors;
    // Strictly below the diagonal, and times the factors of both tokens.
    alignas(16) std::byte grad_scores[kTriangleTiles * Fine::kBytes];
    alignas(16) std::byte grad_system[kTriangleTiles * Fine::kBytes];
    float grad_diagonal[kChunkTokens];                                 // of the scores
    alignas(16) float state_products[DeltaProblem::kMostKeyFeatures];  // each row of S . dS'
    // Steps take turns with two of these, which saves a barrier.
    struct alignas(16) Turn {
      std::byte tiles[kPublished][kChunkTiles * Decayed::kBytes];
      float decays[kChunkTiles][kTileSize];
    } turns[2];
    DecayTerms::Shared decay_terms;
  };

  ATTENTILE_DEVICE ChunkGradients(const Launch& launch, const ChunkTask& task)
      : launch_(launch),
        call_(launch.call),
        task_(task),
        shared_(dynamic_shared_memory<Shared>()),
        warp_(warp_index()),
        first_row_(warp_ * kTileSize),
        products_(launch, task, warp_) {}

  ATTENTILE_DEVICE void run() {
    products_.prefetch();
    if constexpr (kPerFeature) {
      with_decay_rows<Element>(call_, call_.feature_log_decay, task_.chunk, task_.head, first_row_,
                               [](auto rows) { rows.prefetch(); });
    }
    shared_.factors.template find<Element>(launch_, task_, watch_);
    __syncthreads();
    find_score_gradients();
    if (wants_decays()) products_.find_state_products(shared_.state_products);
    __syncthreads();
#pragma unroll 1
    for (int first = 0; first < launch_.plan.key_steps; first += kTogether) {
      StepGradients steps[kTogether] = {};
      products_.multiply_by_states(first, steps);
#pragma unroll 1
      for (int step = first; step < first + kTogether; ++step) {
        finish_step(step, steps[0]);
        steps[0] = steps[kTogether - 1];
      }
    }
    if (wants_decays()) write_head_decays();
    watch_.report(call_, task_.chunk.sequence, task_.head);
  }

 private:
  ATTENTILE_DEVICE bool wants_decays() const {
    return call_.grad_log_decay.present() || call_.grad_feature_log_decay.present();
  }

  ATTENTILE_DEVICE void write_gate(const Numbers& gradient, int token, float value) {
    if (!gradient.present() || token >= task_.chunk.count) return;
    write_number(gradient, task_.gate_offset(gradient, token), value);
    watch_.add(value);
  }

  ATTENTILE_DEVICE void find_score_gradients() {
    Tile of_scores[kChunkTiles] = {};
    Tile of_system[kChunkTiles] = {};
    products_.multiply_by_errors(of_scores, of_system);

    const TokenFactors& factors = shared_.factors;
    float grad_beta[2] = {};
#pragma unroll
    for (int i = 0; i < kTileValues; ++i) {
      if (row_of(i) == column_of(i)) grad_beta[half_of(i)] = of_system[0][i];
    }
    write_row_sums(call_.grad_beta, grad_beta);
#pragma unroll
    for (int n = 0; n < kChunkTiles; ++n) {
      if (n > warp_) break;
      const int first_column = first_row_ - n * kTileSize;
      Tile weights =
          along_tokens(factors.betas + first_column) * along_tokens(factors.keys + first_column);
      if constexpr (!kPerFeature) weights = weights * factors.decays_of_pairs(warp_, warp_ - n);
      Tile scores = of_scores[n] * weights * down_rows(factors.queries + first_row_);
      Tile system = of_system[n] * weights * reading_factors();
#pragma unroll
      for (int i = 0; n == 0 && i < kTileValues; ++i) {
        if (row_of(i) == column_of(i)) shared_.grad_diagonal[first_row_ + row_of(i)] = scores[i];
        if (row_of(i) <= column_of(i)) scores[i] = system[i] = 0;
      }
      Fine(scores).store_quarters(shared_.grad_scores, triangle_index(warp_, warp_ - n));
      Fine(system).store_quarters(shared_.grad_system, triangle_index(warp_, warp_ - n));
    }
  }

  // Each of the four lanes of a row has a part of its sum.
  ATTENTILE_DEVICE void write_row_sums(const Numbers& gradient, const float (&parts)[2]) {
    const float sums[] = {warp_total(parts[0], 4), warp_total(parts[1], 4)};
    const int half = lane_index() % 4;
    if (half < 2)
      write_gate(gradient, first_row_ + row_of(2 * half), half == 0 ? sums[0] : sums[1]);
  }

  ATTENTILE_DEVICE Tile writing_factors() const {
    return down_rows(shared_.factors.betas + first_row_) *
           down_rows(shared_.factors.keys + first_row_);
  }
  ATTENTILE_DEVICE Tile reading_factors() const {
    return writing_factors() * (call_.corrects ? -1.0F : 0.0F);
  }

  template <bool kTransposes = false>
  ATTENTILE_DEVICE static Fine left(const std::byte* triangle, int row, int column) {
    return Fine::template load_quarters<Side::left, kTransposes>(triangle,
                                                                 triangle_index(row, column));
  }

  // The pairs within the warp's own tile, level by level. It leaves one run of the whole tile.
  ATTENTILE_DEVICE StepGradients own_tile(const Tile& q, const Tile& k, Runs& runs) const {
    StepGradients sums{};
#pragma unroll 1
    for (int level = 0; level < Runs::kLevels; ++level) {
      const auto masked = [&](const Fine& tile) {
        return Fine::from([&](int piece, int word) {
          return tile.words[piece][word] & ((Runs::pairs(2 * word, level) ? 0xffffU : 0) |
                                            (Runs::pairs(2 * word + 1, level) ? 0xffff0000U : 0));
        });
      };
      const Tile decays = runs.factors(level);
      const Fine keys = Fine(k * decays).transposed();
      // A token is the later one of all its pairs in a level, or the earlier one. So one product
      // serves the keys that read and those that write.
      const Fine below = left(shared_.grad_system, warp_, warp_);
      const Fine above = left<true>(shared_.grad_system, warp_, warp_);
      const Fine both = Fine::from(
          [&](int piece, int word) { return below.words[piece][word] | above.words[piece][word]; });
      Tile of_queries{};
      Tile of_keys{};
      add_product(of_queries, masked(left(shared_.grad_scores, warp_, warp_)), keys);
      add_product(of_keys, masked(both), keys);
      add_product(of_keys, masked(left<true>(shared_.grad_scores, warp_, warp_)),
                  Fine(q * decays).transposed());
#pragma unroll
      for (int i = 0; i < kTileValues; ++i) {
        sums.query[i] += decays[i] * of_queries[i];
        if (Runs::is_later(i, level)) sums.reading_key[i] += decays[i] * of_keys[i];
        if (!Runs::is_later(i, level)) sums.writing_key[i] += decays[i] * of_keys[i];
      }
      runs.merge(level);
    }
    return sums;
  }

  // Adds the pairs with other tiles, the furthest first, so that the sums decay tile by tile. With
  // a decay for each head the triangles include the decays, and the warp's own tile is like those.
  ATTENTILE_DEVICE void add_other_tiles(const typename Shared::Turn& turn, StepGradients& sums,
                                        Tile& to_the_end) const {
    const auto right = [&](int which, int tile) {
      return Decayed::template load_quarters<Side::right, true>(turn.tiles[which % kPublished],
                                                                tile);
    };
#pragma unroll 1
    for (int tile = 0; tile < warp_ + (kPerFeature ? 0 : 1); ++tile) {
      if constexpr (kPerFeature) {
        const Tile decays = along_features(turn.decays[tile]);
        sums.query = sums.query * decays;
        sums.reading_key = sums.reading_key * decays;
      }
      const Decayed keys = right(kWritingKeys, tile);
      add_product(sums.query, left(shared_.grad_scores, warp_, tile), keys);
      add_product(sums.reading_key, left(shared_.grad_system, warp_, tile), keys);
    }
#pragma unroll 1
    for (int tile = kChunkTiles - 1; tile > warp_ - (kPerFeature ? 0 : 1); --tile) {
      if constexpr (kPerFeature) {
        const Tile decays = along_features(turn.decays[tile]);
        sums.writing_key = sums.writing_key * decays;
        to_the_end = to_the_end * decays;
      }
      add_product(sums.writing_key, left<true>(shared_.grad_scores, tile, warp_),
                  right(kQueries, tile));
      add_product(sums.writing_key, left<true>(shared_.grad_system, tile, warp_),
                  right(kReadingKeys, tile));
    }
  }

  ATTENTILE_DEVICE void finish_step(int step, StepGradients sums) {
    const TokenFactors& factors = shared_.factors;
    const auto stored_q = task_.key_rows<Element>(call_, call_.q, first_row_).load(step);
    const auto stored_k = task_.key_rows<Element>(call_, call_.k, first_row_).load(step);
    const Tile q = stored_q.values();
    const Tile k = stored_k.values();
    sums.query = sums.query * down_rows(factors.queries + first_row_);
    sums.reading_key = sums.reading_key * reading_factors();
    sums.writing_key = sums.writing_key * writing_factors();

    auto& turn = shared_.turns[step % 2];
    DecayTerms terms;
    Tile through = along_features(shared_.state_products + step * kTileSize);
    unsigned resets = 0;  // a bit for each value
    if constexpr (kPerFeature) {
      Runs runs(feature_logs<Element>(call_, task_, factors, warp_, step, watch_));
#pragma unroll
      for (int i = 0; i < kTileValues; ++i) resets |= runs.in[i] <= kLeastLog ? 1U << i : 0;
      const StepGradients own = own_tile(q, k, runs);
      const Tile in = exponentials(runs.in);
      const Tile out = exponentials(runs.out);
      const Tile whole = exponentials(runs.total);
      Fine(k * out).store_quarters(turn.tiles[kWritingKeys], warp_);
      Fine(q * in).store_quarters(turn.tiles[kQueries], warp_);
      Fine(k * in).store_quarters(turn.tiles[kReadingKeys], warp_);
      store_features(turn.decays[warp_], whole);
      __syncthreads();
      terms.to_the_end = ends(k * out * sums.writing_key, through * whole);
      add_other_tiles(turn, sums, terms.to_the_end);
      sums = {sums.query * in + own.query, sums.reading_key * in + own.reading_key,
              sums.writing_key * out + own.writing_key};
    } else {
      stored_k.pieces().store_quarters(turn.tiles[kWritingKeys], warp_);
      stored_q.pieces().store_quarters(turn.tiles[kQueries], warp_);
      const Tile in = factors.decays_in(warp_);
      sums = {sums.query * in, sums.reading_key * in, sums.writing_key * factors.decays_out(warp_)};
      __syncthreads();
      terms.to_the_end =
          ends(k * sums.writing_key, through * fast_exp2(factors.sums[kChunkTokens - 1].x));
      add_other_tiles(turn, sums, terms.to_the_end);
    }
    terms.terms = tile_of([&](int i) {
      return q[i] * sums.query[i] +
             k[i] * (sums.reading_key[i] - (is_last(i) ? 0 : sums.writing_key[i]));
    });
    if (wants_decays()) add_decay_terms(step, terms, resets);

    // The sweeps are done with the record.
    std::byte* const parts =
        launch_.record(task_.head, task_.number) + step * Format<Element>::kReadStepBytes;
    const Tile diagonal = down_rows(shared_.grad_diagonal + first_row_);
    Plain(sums.query + diagonal * k).template store_lanes<Side::left>(parts, warp_);
    Plain(sums.reading_key + sums.writing_key + diagonal * q)
        .template store_lanes<Side::left>(parts, kChunkTiles + warp_);
  }

  // No decay lies between the last token and the chunk's end. That pair would cancel in every sum,
  // and leave rounding errors in gradients that a strong decay makes tiny.
  ATTENTILE_DEVICE bool is_last(int value) const {
    return first_row_ + row_of(value) == task_.chunk.count - 1;
  }

  // The pairs with the state after the chunk: of the keys, and once of the state before it.
  ATTENTILE_DEVICE Tile ends(const Tile& of_keys, const Tile& of_state) const {
    return tile_of([&](int i) {
      return (is_last(i) ? 0 : of_keys[i]) + (first_row_ + row_of(i) == 0 ? of_state[i] : 0);
    });
  }

  ATTENTILE_DEVICE void add_decay_terms(int step, const DecayTerms& terms, unsigned resets) {
    if constexpr (kPerFeature) {
      Tile gradient = terms.gradient(shared_.decay_terms, warp_);
#pragma unroll
      for (int i = 0; i < kTileValues; ++i) {
        if ((resets >> i & 1) != 0) gradient[i] = 0;
        row_sums_[half_of(i)] += gradient[i];
      }
      with_decay_rows<Element>(call_, call_.grad_feature_log_decay, task_.chunk, task_.head,
                               first_row_,
                               [&](auto rows) { rows.store(step, 0, gradient, watch_); });
    } else {
#pragma unroll
      for (int i = 0; i < kTileValues; ++i) {
        row_sums_[half_of(i)] += terms.terms[i];
        to_the_end_ += terms.to_the_end[i];
      }
    }
  }

  ATTENTILE_DEVICE void write_head_decays() {
    if constexpr (!kPerFeature) {
      const DecayTerms terms{{{row_sums_[0], 0, row_sums_[1]}}, {{to_the_end_}}};
      const Tile gradient = terms.gradient(shared_.decay_terms, warp_);
      const Tile logs = down_rows(shared_.factors.logs + first_row_);
      row_sums_[0] = logs[0] <= kLeastLog ? 0 : gradient[0];
      row_sums_[1] = logs[2] <= kLeastLog ? 0 : gradient[2];
    }
    write_row_sums(call_.grad_log_decay, row_sums_);
  }

  const Launch& launch_;
  const Call& call_;
  const ChunkTask& task_;
  Shared& shared_;
  int warp_;
  int first_row_;
  TraceProducts<Element> products_;
  Watch watch_;
  // Sums over the features: of the decays' gradients, or with a decay for each head of its terms.
  float row_sums_[2] = {};
  float to_the_end_ = 0;
};

template <typename Element, bool kPerFeature>
__global__ void __launch_bounds__(kGroupThreads, kPerFeature || sizeof(Element) == 4 ? 2 : 3)
    gradient_kernel(const __grid_constant__ Launch launch) {
  const ChunkTask task(launch.call, launch.first_head, launch.heads);
  if (task.chunk.count > 0) ChunkGradients<Element, kPerFeature>(launch, task).run();
}

}  // namespace

void launch_gradients(const Launch& launch, void* stream) {
  const Call& call = launch.call;
  with_any_element(call.q.type, [&]<typename Element>() {
    with_flag(call.feature_log_decay.present(), [&]<bool kPerFeature>() {
      using Shared = typename ChunkGradients<Element, kPerFeature>::Shared;
      static_assert(sizeof(Shared) <= delta::kPortableSharedBytes);
      launch_kernel<gradient_kernel<Element, kPerFeature>, sizeof(Shared)>(
          call.most_chunks * launch.heads, kGroupThreads, stream, launch);
    });
  });
}

}  // namespace attentile::cuda::delta_kernels::portable
