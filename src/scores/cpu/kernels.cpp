// Sparse scores on the CPU: each tile of the product is searched while it is in the L1 cache.
#include "scores/cpu/kernels.hpp"

#include "base/cpu/runtime/float_mode.hpp"
#include "base/cpu/simd/compare.hpp"
#include "base/cpu/simd/feature_maps.hpp"
#include "base/cpu/simd/product.hpp"
#include "base/cpu/simd/tensor_rows.hpp"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

using scores::kCpuTileQueries;
using scores::Problem;

template <typename Real>
constexpr int64_t kTileKeys = scores::kCpuTileBytes / sizeof(Real);

// Keys past the last repeat it, and are never visible.
template <typename Real>
void pack_keys(const SparseScoresCall& call, int64_t item, int64_t tile) {
  const Problem& problem = call.problem;
  const TensorRows k(problem.k, call.plan.key_items, item);
  Real* const target =
      &call.plan.keys.in(call.workspace).item<Real>(call.plan.key_items, item)(tile, 0);
  for (int64_t first = 0; first < kTileKeys<Real>; first += kLanes<Real>) {
    Run keys[kLanes<Real>];
    for (int64_t lane = 0; lane < kLanes<Real>; ++lane) {
      keys[lane] = k.at(smaller(tile * kTileKeys<Real> + first + lane, problem.keys - 1), 0);
    }
    for_each_column<Real>(keys, problem.features, [&](int64_t feature, Vector<Real> column) {
      store(target + feature * kTileKeys<Real> + first, column);
    });
  }
  apply_map(problem.feature_map, target, problem.features * kTileKeys<Real>);
}

// One tile of queries against all the keys that they see.
template <typename Real>
class QueryTile {
 public:
  QueryTile(const SparseScoresCall& call, int64_t item, int64_t first, void* scratch)
      : problem_(call.problem),
        first_(first),
        count_(smaller(kCpuTileQueries, problem_.queries - first)),
        first_row_(item * problem_.queries + first),
        pitch_(call.plan.query_pitch),
        capacity_(scores::candidate_capacity(problem_.top_k, kKeys)),
        queries_(static_cast<Real*>(scratch)),
        candidates_(
            static_cast<Candidate*>(static_cast<void*>(queries_ + kCpuTileQueries * pitch_))),
        keys_(call.plan.keys.in(call.workspace)
                  .item<Real>(problem_.key_items, problem_.key_item(item))) {
    const TensorRows q(problem_.q, problem_.items, item);
    for (int64_t row = 0; row < count_; ++row) {
      Real* const line = queries_ + row * pitch_;
      read_run(q.at(first + row, 0), problem_.features, line);
      apply_map(problem_.feature_map, line, problem_.features);
      cutoffs_[row] =
          static_cast<Real>(problem_.top_k > 0 ? __builtin_nan("") : problem_.threshold);
    }
  }

  // Returns whether the offsets suited the rows.
  bool run(bool redoes_overflows) {
    const int64_t end = problem_.visible(first_ + count_ - 1);
    for (int64_t key = 0; key < end; key += kKeys) {
      multiply(key / kKeys);
      if (redoes_overflows) scale_and_redo_overflows(key / kKeys);
      search(key, redoes_overflows);
    }
    bool suited = true;
    for (int64_t row = 0; row < count_; ++row) suited &= finish(row);
    return suited;
  }

 private:
  using Candidate = ScoreCandidate<Real>;
  static constexpr int64_t kKeys = kTileKeys<Real>;
  // Long sums are taken in parts, which keeps their rounding error small.
  static constexpr int64_t kDepth = 256;

  int64_t& offset(int64_t row) const { return problem_.row_offsets.at<int64_t>(first_row_ + row); }

  void multiply(int64_t tile) {
    fill_zeros(scores_, count_ * kKeys);
    for (int64_t first = 0; first < problem_.features; first += kDepth) {
      add_product<Gaps::none>(LeftFactor<Real>{queries_ + first, pitch_, 1},
                              RightFactor<Real>{&keys_(tile, first * kKeys), kKeys}, count_,
                              smaller(kDepth, problem_.features - first), kKeys,
                              AddTo<Real>{scores_, kKeys});
    }
  }

  // Sums that are not finite are taken again in float64.
  [[gnu::noinline]] void scale_and_redo_overflows(int64_t tile) {
    for (int64_t at = 0; at < count_ * kKeys; ++at) {
      Real& score = scores_[at];
      score = score * static_cast<Real>(problem_.scale) * static_cast<Real>(problem_.second_scale);
      if (__builtin_isfinite(score) != 0) continue;
      const Real* const query = queries_ + at / kKeys * pitch_;
      double sum = 0;
      for (int64_t i = 0; i < problem_.features && __builtin_isnan(sum) == 0; ++i) {
        sum += double{query[i]} * keys_(tile, i * kKeys + at % kKeys);
      }
      score = static_cast<Real>(sum * problem_.scale * problem_.second_scale);
    }
  }

  void search(int64_t key, bool already_scaled) {
    const auto scale = static_cast<Real>(already_scaled ? 1 : problem_.scale);
    const auto second_scale = static_cast<Real>(already_scaled ? 1 : problem_.second_scale);
    const bool whole = key + kKeys <= problem_.visible(first_);
    // Rows with hits are listed first, as a branch on each row would be mispredicted.
    uint32_t hits[kCpuTileQueries];
    int64_t rows[kCpuTileQueries];
    int64_t listed = 0;
    for (int64_t row = 0; row < count_; ++row) {
      uint32_t bits = 0;
      ATTENTILE_UNROLL
      for (int64_t at = 0; at < kKeys; at += kLanes<Real>) {
        const Vector<Real> scores = load(scores_ + row * kKeys + at) * scale * second_scale;
        store(scores_ + row * kKeys + at, scores);
        bits |= lanes_above(scores, splat(cutoffs_[row])) << at;
      }
      if (!whole) {
        const int64_t seen = clamped<int64_t>(problem_.visible(first_ + row) - key, 0, kKeys);
        bits &= static_cast<uint32_t>((uint64_t{1} << seen) - 1);
      }
      hits[listed] = bits;
      rows[listed] = row;
      listed += int64_t{bits != 0};
    }
    for (int64_t index = 0; index < listed; ++index) take(rows[index], key, hits[index]);
  }

  void take(int64_t row, int64_t key, uint32_t hits) {
    if (problem_.counts) {
      written_[row] += __builtin_popcount(hits);
      return;
    }
    if (settled_[row]) return;
    Candidate* const candidates = candidates_ + row * capacity_;
    int64_t held = held_[row];
    for (; hits != 0; hits &= hits - 1) {
      const int lane = __builtin_ctz(hits);
      candidates[held++] = {scores_[row * kKeys + lane], static_cast<int32_t>(key + lane)};
    }
    held_[row] = held;
    if (held + kKeys > capacity_) problem_.top_k > 0 ? cut_back(row) : write(row);
  }

  void cut_back(int64_t row) {
    cutoffs_[row] = keep_best_candidates(candidates_ + row * capacity_, held_[row], problem_.top_k);
    held_[row] = problem_.top_k;
    settled_[row] = __builtin_isnan(cutoffs_[row]) != 0;
  }

  void write(int64_t row) {
    const Candidate* const candidates = candidates_ + row * capacity_;
    const int64_t room = offset(row + 1) - offset(row) - written_[row];
    const int64_t count = smaller(held_[row], room);
    for (int64_t first = 0; first < count; first += kKeys) {
      const int64_t entry = offset(row) + written_[row] + first;
      const int64_t some = smaller(kKeys, count - first);
      Real scores[kKeys] = {};
      for (int64_t index = 0; index < some; ++index) {
        scores[index] = candidates[first + index].score;
        problem_.columns.at<int32_t>(entry + index) = candidates[first + index].column;
      }
      const Run values{static_cast<std::byte*>(problem_.values.data), problem_.type(),
                       problem_.values.stride};
      write_run(scores, some, Real{1}, values.from(entry));
    }
    written_[row] += held_[row];
    held_[row] = 0;
  }

  bool finish(int64_t row) {
    if (problem_.counts) {
      offset(row + 1) = written_[row];
      return true;
    }
    if (problem_.top_k > 0 && held_[row] > problem_.top_k) cut_back(row);
    write(row);
    return written_[row] == offset(row + 1) - offset(row);
  }

  const Problem& problem_;
  int64_t first_;
  int64_t count_;
  int64_t first_row_;
  int64_t pitch_;
  int64_t capacity_;
  Real* queries_;
  Candidate* candidates_;
  MatrixItem<Real> keys_;
  alignas(kCacheLineBytes) Real scores_[kCpuTileQueries * kKeys];
  Real cutoffs_[kCpuTileQueries];
  int64_t held_[kCpuTileQueries] = {};
  int64_t written_[kCpuTileQueries] = {};
  bool settled_[kCpuTileQueries] = {};  // its best are all NaN, which no later key can displace
};

template <typename Real>
bool run_as(const SparseScoresCall& call) {
  const Problem& problem = call.problem;
  const scores::CpuPlan& plan = call.plan;
  const int64_t key_tiles = ceil_div(problem.keys, kTileKeys<Real>);
  for_each_item(call.threads, plan.workers, plan.key_items.count() * key_tiles,
                [&](int64_t /*worker*/, int64_t task) {
                  pack_keys<Real>(call, task / key_tiles, task % key_tiles);
                });

  // The last tiles come first, since under `causal` they are the longest.
  const int64_t tiles = ceil_div(problem.queries, kCpuTileQueries);
  SharedFlag misfit;
  for_each_item(
      call.threads, plan.workers, problem.items.count() * tiles, [&](int64_t worker, int64_t task) {
        const auto run_tile = [&](bool redoes_overflows) {
          QueryTile<Real> tile(call, task / tiles, (tiles - 1 - task % tiles) * kCpuTileQueries,
                               call.workspace + plan.scratch_offset + worker * plan.scratch_bytes);
          return tile.run(redoes_overflows);
        };
        const OverflowWatch overflow;
        bool tile_suited = run_tile(false);
        if (sizeof(Real) == 4 && overflow.noticed()) tile_suited = run_tile(true);
        if (!tile_suited) misfit.raise();
      });
  return !misfit.raised();
}

}  // namespace

bool find_sparse_scores(const SparseScoresCall& call) {
  return call.problem.type() == ElementType::float64 ? run_as<double>(call) : run_as<float>(call);
}

}  // namespace attentile::cpu::ATTENTILE_ISA
