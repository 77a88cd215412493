// The first kernel. For each chunk and value head, one warpgroup makes all that needs no state: the
// tokens' factors, the scores, and the inverse that either sweep multiplies by.
#include "base/cuda/ptx/bulk_store.cuh"
#include "base/cuda/ptx/dependent_launch.cuh"
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/prefix_sum.cuh"
#include "base/cuda/tile/tile_product.cuh"
#include "base/cuda/tile/warp_reductions.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "delta/hopper/backward/feature_scores.cuh"
#include "delta/hopper/backward/panels.cuh"
#include "delta/hopper/inverse.cuh"

namespace attentile::cuda::delta_kernels::backward {
namespace {

template <bool kFeatureDecay>
struct PreparationShared {
  // First q and k, which a decay for each feature turns into its three tiles; then the results.
  KeyTile tiles[kFeatureDecay ? 3 : 2];
  union {
    FeatureScratch features;
    InverseScratch inverse;
  };
  ChunkNumbers numbers;
  float right[kChunkTokens];  // see BetaFactors
  float inverse_left[kChunkTokens];
  float couplings[kGroupWarps];
};

// With beta = left right, the inverse of I + left L right gives both of the sweeps' inverses by a
// scaling of its rows and columns. For that a beta of 0 is replaced by a negligible one. In float16
// the factors are equal, which keeps all entries within its range.
template <typename Element>
struct BetaFactors {
  static constexpr bool kBalanced = std::is_same_v<Element, Float16>;
  float left;
  float right = 1;

  ATTENTILE_DEVICE explicit BetaFactors(float beta) {
    constexpr float kNegligible = kBalanced ? 0x1p-22F : 0x1p-40F;
    left = fabsf(beta) < kNegligible ? kNegligible : beta;
    if constexpr (kBalanced) {
      right = sqrtf(fabsf(left));
      left = copysignf(right, left);
    }
  }
};

template <typename Element, bool kFeatureDecay>
class Preparation {
  using Shared = PreparationShared<kFeatureDecay>;
  using Beta = BetaFactors<Element>;

 public:
  ATTENTILE_DEVICE Preparation(const Round& round, Shared& shared)
      : round_(round), call_(round.call), shared_(shared) {}

  // Writes one piece of the record, and returns whether the chunk needs both.
  ATTENTILE_DEVICE bool run(int piece) {
    const RowSpan rows = round_.key_rows(shared_.numbers.chunk, shared_.numbers.key_head);
    start_panel_copies<Element>(tile(0), call_.q, call_.key_columns, rows, 0, kMostKeyPanels);
    start_panel_copies<Element>(tile(1), call_.k, call_.key_columns, rows, 0, kMostKeyPanels);
    make_numbers();

    FeatureScores scores = make_scores(piece);
    weigh(scores);
    Fragments<Element, 64> query_scores = piece_of<Element>(scores.queries, piece);
    query_scores.pin_all();
    const float beta[] = {shared_.numbers.beta[thread_row(0)], shared_.numbers.beta[thread_row(1)]};
    measure_coupling(scores.keys, beta);
    const Beta factors[] = {Beta(beta[0]), Beta(beta[1])};
    if constexpr (Beta::kBalanced) scale_columns(scores.keys, shared_.right);
    start_inverse<Element>(shared_.inverse, scores.keys, {factors[0].left, factors[1].left});
    if (threadIdx.x == 0) wait_for_bulk_reads();
    __syncthreads();

    store_tile(tile(0) + RecordLayout::scores(), query_scores);
    store_inverses(factors, piece);
    const bool split = is_ill_conditioned();
    if (threadIdx.x == 0) shared_.numbers.sweep.split = split;
    share_tiles();
    if (threadIdx.x == 0) {
      store_bytes(round_.record(blockIdx.x, piece), tile(0), RecordLayout::queries_in());
      if (piece == 0) {
        store_bytes(round_.numbers(blockIdx.x), shared_address(&shared_.numbers),
                    sizeof(ChunkNumbers));
      }
      commit_bulk_stores();
      wait_for_bulk_reads();
    }
    return split;
  }

 private:
  ATTENTILE_DEVICE uint32_t tile(int index) const { return shared_.tiles[index].address(); }
  ATTENTILE_DEVICE RowSpan value_rows() const {
    return round_.value_rows(shared_.numbers.chunk, shared_.numbers.head);
  }
  ATTENTILE_DEVICE void raise_flag() const {
    round_.raise_flag(shared_.numbers.chunk.sequence, shared_.numbers.head);
  }

  ATTENTILE_DEVICE float gate(const Numbers& gates, int token) const {
    const RowSpan rows = value_rows();
    if (!gates.present() || token >= rows.count) return 0;
    return read_number(gates, gates.offset(rows.item, rows.head, rows.first + token));
  }

  // Two threads take each token: one its query, and one its key. It also waits for the tiles.
  ATTENTILE_DEVICE void make_numbers() {
    const int token = group_thread() % kChunkTokens;
    const int half = token / kWarpThreads;
    const int x = group_thread() / kChunkTokens;
    const float beta = gate(call_.beta, token);
    const float logs[] = {gate(call_.log_decay, lane_index()),
                          gate(call_.log_decay, kWarpThreads + lane_index())};
    if (!(logs[0] <= 0 && logs[1] <= 0)) raise_flag();
    double sum = 0;
    double total = 0;
    if constexpr (!kFeatureDecay) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const double running =
            total + warp_running_sum<double>(fmaxf(logs[i], kResetLogDecay) * kLog2E);
        if (i == half) sum = running;
        total = __shfl_sync(kWholeWarp, running, kWarpThreads - 1);
      }
      shared_.numbers.sweep.carry[threadIdx.x] = exp2f(static_cast<float>(total));
    }
    const float in = fast_exp2(static_cast<float>(sum));
    const float out = fast_exp2(static_cast<float>(total - sum));

    wait_for_block_copies();
    ChunkNumbers& numbers = shared_.numbers;
    const float norm = call_.l2_norm ? norm_of(shared_.tiles[x], token) : 1;
    numbers.norms[x][token] = norm;
    if (x == 0) {
      numbers.sweep.query_in[token] = call_.scale * norm * in;
      numbers.log_decay[token] = half == 0 ? logs[0] : logs[1];
      numbers.sum_high[token] = static_cast<float>(sum);
      numbers.sum_low[token] = static_cast<float>(sum - static_cast<float>(sum));
      const Beta factors(beta);
      shared_.right[token] = factors.right;
      shared_.inverse_left[token] = 1 / factors.left;
    } else {
      numbers.sweep.read[0][token] = -norm * in;
      numbers.sweep.read[1][token] = norm * out;
      numbers.sweep.write[0][token] = beta * norm * out;
      numbers.sweep.write[1][token] = -beta * norm * in;
      numbers.beta[token] = beta;
      numbers.writer[token] = beta * norm;
    }
    __syncthreads();
  }

  ATTENTILE_DEVICE float norm_of(const KeyTile& rows, int token) const {
    float squares = DeltaProblem::kNormEpsilon;
#pragma unroll 4
    for (int n = 0; n < round_.layout.key_panels * 8; ++n) {
      const RowVector<Element> vector(&rows, token, n);
      squares += vector.dot(vector, 0);
    }
    if (!isfinite(squares)) raise_flag();
    return 1 / sqrtf(squares);
  }

  ATTENTILE_DEVICE FeatureScores make_scores(int piece) {
    if constexpr (kFeatureDecay) {
      const FeatureScores scores = feature_scores<Element>(
          call_, value_rows(), tile(0), tile(1), round_.layout.key_panels * 4, shared_.features,
          [] { __syncthreads(); },
          [&](int step, const DecayedBlock& block) { keep(block, step, piece); });
      if (scores.invalid) raise_flag();
      share_tiles();
      if (threadIdx.x == 0) {
        const int bytes = round_.layout.key_bytes;
        std::byte* const first = round_.record(blockIdx.x, piece) + RecordLayout::queries_in();
        for (int i = 0; i < 3; ++i) store_bytes(first + i * bytes, tile(i), bytes);
        commit_bulk_stores();
      }
      return scores;
    } else {
      FeatureScores scores;
      const auto keys = shared_.tiles[1].over_columns();
      start_product<Element>(scores.queries, Into::overwrite, shared_.tiles[0].over_columns(),
                             keys);
      start_product<Element>(scores.keys, Into::overwrite, keys, keys);
      scores.keys.finish();
      scores.queries.pin_all();
      return scores;
    }
  }

  ATTENTILE_DEVICE void keep(const DecayedBlock& block, int step, int piece) {
    const uint32_t own = BlockAddresses(tile(0))[step];
    store_matrices(own, piece_of<Element>(block.queries_in, piece).words);
    store_matrices(own + sizeof(KeyTile), piece_of<Element>(block.keys_in, piece).words);
    store_matrices(own + 2 * sizeof(KeyTile), piece_of<Element>(block.keys_out, piece).words);
    if (threadIdx.x < 4) {
      float* const carry = shared_.numbers.sweep.carry + step * 16 + thread_first_column();
#pragma unroll
      for (const int column : {0, 1, 8, 9}) carry[column] = block.total.at(0, column);
    }
  }

  // Applies the norms, the scale, a head's decay and the masks.
  ATTENTILE_DEVICE void weigh(FeatureScores& scores) const {
    const auto& norms = shared_.numbers.norms;
    const float of_queries[] = {call_.scale * norms[0][thread_row(0)],
                                call_.scale * norms[0][thread_row(1)]};
    const float of_keys[] = {norms[1][thread_row(0)], norms[1][thread_row(1)]};
    const PairDecays decays(shared_.numbers);
    const Diagonal diagonal;
    scores.queries.for_each([&](float& query_score, int r, int column) {
      const float factor =
          column_entry(norms[1], column) * (kFeatureDecay ? 1 : decays.at(r, column));
      float& key_score = scores.keys.at(r, column);
      query_score = column <= diagonal.column(r) ? query_score * of_queries[r] * factor : 0;
      key_score = column < diagonal.column(r) ? key_score * of_keys[r] * factor : 0;
    });
  }

  // Both are stored transposed.
  ATTENTILE_DEVICE void store_inverses(const Beta (&factors)[kThreadRows], int piece) {
    Accumulator<64> forward = finish_inverse<Element>(shared_.inverse).sum();
    Accumulator<64> reverse = forward;
    if constexpr (Beta::kBalanced) {
      const float own[] = {1 / factors[0].right, 1 / factors[1].right};
      reverse.for_each([&](float& value, int r, int column) {
        value *= own[r] * column_entry(shared_.right, column);
      });
    }
    store_tile(tile(0) + RecordLayout::inverse(true), piece_of<Element>(reverse, piece));
    forward.for_each([&](float& value, int r, int column) {
      value *= factors[r].left * column_entry(shared_.inverse_left, column);
    });
    store_tile(tile(0) + RecordLayout::inverse(false), piece_of<Element>(forward, piece));
  }

  // How much the tokens undo each other's updates. Where that is much, as with repeated keys or
  // beta near 2, sums over the tokens cancel, and the roundings of their terms do not.
  ATTENTILE_DEVICE void measure_coupling(Accumulator<64>& key_scores,
                                         const float (&beta)[kThreadRows]) {
    float sum = 0;
    key_scores.for_each([&](float score, int r, int column) {
      const float both = fabsf(beta[r] * column_entry(shared_.numbers.beta, column));
      sum = fmaf(score * score, fmaf(both, both, both), sum);
    });
    sum = warp_total(sum);
    if (lane_index() == 0) shared_.couplings[group_warp()] = sum;
  }

  // The bound comes from a model of the roundings. Below it, errors stay near those of random keys.
  ATTENTILE_DEVICE bool is_ill_conditioned() const {
    float sum = 0;
    for (const float part : shared_.couplings) sum += part;
    return sum > static_cast<float>(shared_.numbers.chunk.count);
  }

  const Round& round_;
  const Call& call_;
  Shared& shared_;
};

// Whether a chunk needs two pieces is known only when most of the first is gone, so the second is
// made by doing everything again.
template <typename Element, bool kFeatureDecay>
__global__ void __launch_bounds__(kGroupThreads, kFeatureDecay ? 3 : 4)
    delta_preparation_kernel(const __grid_constant__ Round round) {
  auto& shared = dynamic_shared_memory<PreparationShared<kFeatureDecay>>();
  let_next_kernel_start();
  const Chunk chunk = round.call.chunk(blockIdx.x / round.value_heads());
  if (chunk.count == 0) return;
  if (threadIdx.x == 0) {
    ChunkNumbers& numbers = shared.numbers;
    numbers.chunk = chunk;
    numbers.head = blockIdx.x % round.value_heads();
    numbers.key_head = round.by_group.divide(numbers.head).quotient;
    numbers.member = round.by_group.divide(numbers.head).remainder;
  }
#pragma unroll 1
  for (int piece = 0; piece < 2; ++piece) {
    __syncthreads();
    if (!Preparation<Element, kFeatureDecay>(round, shared).run(piece)) return;
  }
}

}  // namespace

void launch_preparation(const Round& round, void* stream) {
  with_kernel<2>(round.call.q.type, round.layout.feature_decay, [&]<typename Element, int kKind>() {
    launch_kernel<delta_preparation_kernel<Element, kKind == 1>,
                  sizeof(PreparationShared<kKind == 1>)>(round.index(round.call.most_chunks, 0),
                                                         kGroupThreads, stream, round);
  });
}

}  // namespace attentile::cuda::delta_kernels::backward
