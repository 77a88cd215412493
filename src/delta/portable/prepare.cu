// Makes the record of every chunk: all that does not depend on the state.
//
// With A and P the decayed scores of the keys and of the queries, the feedback is
// X = A inverse(I + beta A), and N = I - beta X. The record holds
//   reads     the negated keys and the queries, decayed from the chunk's start
//   scores    P N
//   betas
//   feedback  -X, transposed
//   writes    (N^T keys)^T, with the keys decayed to the chunk's end; and the chunk's decay.
// N is multiplied out here, in the fine pieces, because the updates of a repeated key cancel.
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "delta/portable/chunk_scores.cuh"

namespace attentile::cuda::delta_kernels::portable {
namespace {

template <typename Element>
struct Shared {
  TokenFactors factors;
  union {
    ScoreExchange<Element> turns[2];
    std::byte
        inverse[kTriangleTiles * Format<Element>::Fine::kBytes];  // the tiles of N, transposed
  };
  // A's tiles, and one tile further right those of X^T. The padding spreads rows over the banks.
  alignas(16) float system[kChunkTokens][kChunkTokens + kTileSize + 4];

  ATTENTILE_DEVICE float* feedback_column(int column) { return system[column] + kTileSize; }
};

ATTENTILE_DEVICE float4 four_at(const float* first) {
  return *reinterpret_cast<const float4*>(first);
}

// When a key repeats with beta near 2, the feedback alternates in sign and hardly fades. Beyond
// this sum of its magnitudes the errors that it amplifies are too large for float32.
constexpr float kMostFloat32Feedback = 12;

// X = A - A beta X, by forward substitution. Two lanes share each of the warp's 16 columns. It
// returns the sum of the magnitudes of beta X in a column.
template <typename Element>
ATTENTILE_DEVICE float solve(Shared<Element>& shared, int warp) {
  const int column = warp * kTileSize + lane_index() % kTileSize;
  const int half = lane_index() / kTileSize;
  float* const found = shared.feedback_column(column);
  const float* const betas = shared.factors.betas;
  float magnitudes = 0;
#pragma unroll 1
  for (int first = warp * kTileSize; first < kChunkTokens; first += kTileSize) {
    const auto* const rows = shared.system + first;
    float x[kTileSize];
#pragma unroll
    for (int i = 0; i < kTileSize; ++i) x[i] = 0.5F * rows[i][column];  // half in each lane
#pragma unroll 1
    for (int m = warp * kTileSize + 4 * half; m < first; m += 8) {
      const float4 beta = four_at(betas + m);
      const float4 earlier = four_at(found + m);
      const float4 y{beta.x * earlier.x, beta.y * earlier.y, beta.z * earlier.z,
                     beta.w * earlier.w};
#pragma unroll
      for (int i = 0; i < kTileSize; ++i) {
        const float4 a = four_at(rows[i] + m);
        x[i] = fmaf(-a.w, y.w, fmaf(-a.z, y.z, fmaf(-a.y, y.y, fmaf(-a.x, y.x, x[i]))));
      }
    }
#pragma unroll
    for (int i = 0; i < kTileSize; ++i) x[i] += __shfl_xor_sync(kWholeWarp, x[i], kTileSize);
    float y[kTileSize];
#pragma unroll
    for (int i = 0; i < kTileSize; ++i) {
#pragma unroll
      for (int m = 0; m < i; m += 4) {
        const float4 a = four_at(rows[i] + first + m);
        const float terms[] = {a.x, a.y, a.z, a.w};
#pragma unroll
        for (int n = 0; n < smaller(4, i - m); ++n) x[i] = fmaf(-terms[n], y[m + n], x[i]);
      }
      y[i] = betas[first + i] * x[i];
      magnitudes += fabsf(y[i]);
    }
#pragma unroll
    for (int i = 0; i < kTileSize; i += 4) {
      const float4 four{x[i], x[i + 1], x[i + 2], x[i + 3]};
      if (half == 0) *reinterpret_cast<float4*>(found + first + i) = four;
    }
    __syncwarp();
  }
  return magnitudes;
}

// A weak decay is kept as its difference from 1, which is negative, since the rounding errors of
// a number near 1 would add up over the chunks.
ATTENTILE_DEVICE float stored_decay(float log) {
  return log > -1 ? -fabsf(expm1f(log * kLn2)) : fast_exp2(log);
}

template <typename Element, bool kPerFeature>
class Preparation {
  using Plain = typename Format<Element>::Plain;
  using Fine = typename Format<Element>::Fine;

 public:
  ATTENTILE_DEVICE Preparation(const Launch& launch, const ChunkTask& task)
      : launch_(launch),
        call_(launch.call),
        task_(task),
        shared_(dynamic_shared_memory<Shared<Element>>()),
        record_(launch.record(task.head, task.number)),
        warp_(warp_index()) {}

  ATTENTILE_DEVICE void run() {
    if constexpr (kPerFeature) {
      with_decay_rows<Element>(call_, call_.feature_log_decay, task_.chunk, task_.head,
                               warp_ * kTileSize, [](auto rows) { rows.prefetch(); });
    }
    shared_.factors.template find<Element>(launch_, task_, watch_);
    __syncthreads();
    if (threadIdx.x < kChunkTokens) {
      reinterpret_cast<float*>(record_ + launch_.plan.record.betas)[threadIdx.x] =
          shared_.factors.betas[threadIdx.x];
    }
    ChunkScores scores = ChunkScorer<Element, kPerFeature>::run(launch_, task_, shared_.factors,
                                                                shared_.turns, watch_);
    finish_scores(scores);
    __syncthreads();
    const float feedback = call_.corrects ? solve(shared_, warp_) : 0;
    watch_.fail_if(std::is_same_v<Element, float> && feedback > kMostFloat32Feedback);
    store_inverse();
    __syncthreads();
    store_scores(scores.queries);
#pragma unroll 1
    for (int step = warp_; step < launch_.plan.key_steps; step += kGroupWarps) store_writes(step);
    watch_.report(call_, task_.chunk.sequence, task_.head);
  }

 private:
  // Applies the factors and the causal mask, and puts A in shared memory.
  ATTENTILE_DEVICE void finish_scores(ChunkScores& scores) {
    const TokenFactors& factors = shared_.factors;
    const int first_row = warp_ * kTileSize;
#pragma unroll
    for (int n = 0; n < kChunkTiles; ++n) {
      if (n > warp_) break;
      const int first_column = first_row - n * kTileSize;
      Tile weights = along_tokens(factors.keys + first_column);
      if constexpr (!kPerFeature) weights = weights * factors.decays_of_pairs(warp_, warp_ - n);
      const Tile queries = scores.queries[n] * down_rows(factors.queries + first_row) * weights;
      const Tile keys = scores.keys[n] * down_rows(factors.keys + first_row) * weights;
#pragma unroll
      for (int i = 0; i < kTileValues; ++i) {
        scores.queries[n][i] = n > 0 || column_of(i) <= row_of(i) ? queries[i] : 0;
        shared_.system[first_row + row_of(i)][first_column + column_of(i)] =
            n > 0 || column_of(i) < row_of(i) ? keys[i] : 0;
      }
    }
  }

  ATTENTILE_DEVICE void store_inverse() {
#pragma unroll 1
    for (int tile = warp_; tile < kChunkTiles; ++tile) {
      const Tile feedback = tile_of([&](int i) {
        const float* const column = shared_.feedback_column(warp_ * kTileSize + row_of(i));
        return call_.corrects ? -column[tile * kTileSize + column_of(i)] : 0;
      });
      const Tile identity =
          tile_of([&](int i) { return tile == warp_ && row_of(i) == column_of(i) ? 1.0F : 0.0F; });
      const int index = triangle_index(tile, warp_);
      Fine(identity + feedback * along_tokens(shared_.factors.betas + tile * kTileSize))
          .store_quarters(shared_.inverse, index);
      if (launch_.backward()) {
        Fine(feedback).store_quarters(record_ + launch_.plan.record.feedback, index);
      }
    }
  }

  ATTENTILE_DEVICE Fine inverse_tile(int row, int column) const {
    return Fine::template load_quarters<Side::right>(shared_.inverse, triangle_index(row, column));
  }

  ATTENTILE_DEVICE void store_scores(const Tile (&queries)[kChunkTiles]) const {
    Fine left[kChunkTiles];
#pragma unroll
    for (int n = 0; n < kChunkTiles; ++n) left[n] = Fine(queries[n]);
#pragma unroll 1
    for (int column = 0; column <= warp_; ++column) {
      Tile sum{};
#pragma unroll
      for (int n = 0; n < kChunkTiles; ++n) {
        if (warp_ - n >= column) add_product(sum, left[n], inverse_tile(warp_ - n, column));
      }
      Plain(sum).store_quarters(record_ + launch_.plan.record.scores,
                                triangle_index(warp_, column));
    }
  }

  // Here a warp takes all the tokens of one step.
  ATTENTILE_DEVICE void store_writes(int step) {
    const TokenFactors& factors = shared_.factors;
    const auto k_rows = task_.key_rows<Element>(call_, call_.k, 0);
    Tile writes[kChunkTiles] = {};
    Tile later{};  // the logarithms of the later tiles' decays
    StoredTile<Element> next = k_rows.load(step, kChunkTiles - 1);
#pragma unroll 1
    for (int tile = kChunkTiles - 1; tile >= 0; --tile) {
      Tile keys = next.values() * down_rows(factors.keys + tile * kTileSize);
      next = k_rows.load(step, larger(tile - 1, 0));
      if constexpr (kPerFeature) {
        Runs runs(feature_logs<Element>(call_, task_, factors, tile, step, watch_));
#pragma unroll
        for (int level = 0; level < Runs::kLevels; ++level) runs.merge(level);
        keys = keys * exponentials(runs.out + later);
        later = later + runs.total;
      } else {
        keys = keys * factors.decays_out(tile);
      }
      const Fine left = Fine(keys).transposed();
#pragma unroll
      for (int column = 0; column < kChunkTiles; ++column) {
        if (column <= tile) add_product(writes[column], left, inverse_tile(tile, column));
      }
    }

    std::byte* const target =
        record_ + launch_.plan.record.writes + step * Format<Element>::kWriteStepBytes;
#pragma unroll
    for (int tile = 0; tile < kChunkTiles; ++tile) Plain(writes[tile]).store_quarters(target, tile);
    const int slot = lane_index() / 4;
    float log = factors.sums[kChunkTokens - 1].x;
#pragma unroll
    for (int each = 0; kPerFeature && each < kSlots; ++each) {
      if (each == slot) log = later[value_at(0, each)];
    }
    auto* const decays = reinterpret_cast<float*>(target + kChunkTiles * Plain::kBytes);
    if (slot < kSlots) decays[lane_index() % 4 * kSlots + slot] = stored_decay(log);
  }

  const Launch& launch_;
  const Call& call_;
  const ChunkTask& task_;
  Shared<Element>& shared_;
  std::byte* record_;
  int warp_;
  Watch watch_;
};

// As many as the registers allow.
template <typename Element, bool kPerFeature>
constexpr int kResidentBlocks = kPerFeature || std::is_same_v<Element, float> ? 2
                                : std::is_same_v<Element, Float16>            ? 3
                                                                              : 4;

template <typename Element, bool kPerFeature>
__global__ void __launch_bounds__(kGroupThreads, kResidentBlocks<Element, kPerFeature>)
    prepare_kernel(const __grid_constant__ Launch launch) {
  const ChunkTask task(launch.call, launch.first_head, launch.heads);
  if (task.chunk.count > 0) Preparation<Element, kPerFeature>(launch, task).run();
}

}  // namespace

void launch_preparation(const Launch& launch, void* stream) {
  const Call& call = launch.call;
  with_any_element(call.q.type, [&]<typename Element>() {
    with_flag(call.feature_log_decay.present(), [&]<bool kPerFeature>() {
      launch_kernel<prepare_kernel<Element, kPerFeature>, sizeof(Shared<Element>)>(
          call.most_chunks * launch.heads, kGroupThreads, stream, launch);
    });
  });
}

}  // namespace attentile::cuda::delta_kernels::portable
