#include <bit>
#include <cmath>
#include <limits>
#include <type_traits>
#include <utility>

#include "base/failure.hpp"
#include "scores/cpu/kernels.hpp"
#include "scores/validate.hpp"

namespace attentile::cpu {
namespace {

// An integer that orders as the scores do, with NaN last and both zeros alike.
template <typename Real>
auto rank_of(Real score) {
  using Bits = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max();
  const auto bits = std::bit_cast<Bits>(score);
  const Bits size = bits & kMagnitude;
  return std::isnan(score) ? kMagnitude : bits < 0 ? -size : size;
}

// The `wanted`-th largest, which it finds by quickselect. The partition has no branch, since one on
// random scores is mispredicted half the time. `spare` is as long as `ranks`.
template <typename Rank>
Rank select_rank(Rank* ranks, Rank* spare, int64_t count, int64_t wanted) {
  for (;;) {
    // NOLINTBEGIN(clang-analyzer-core.*): 1 <= wanted <= count holds throughout
    const Rank first = ranks[0];
    const Rank last = ranks[count - 1];
    const Rank pivot = clamped(ranks[count / 2], smaller(first, last), larger(first, last));
    // NOLINTEND(clang-analyzer-core.*)
    int64_t above = 0;
    int64_t below = 0;
    for (int64_t index = 0; index < count; ++index) {
      const Rank rank = spare[below] = ranks[above] = ranks[index];
      above += int64_t{rank > pivot};
      below += int64_t{rank < pivot};
    }
    if (wanted <= above) {
      count = above;
      continue;
    }
    if (wanted <= count - below) return pivot;
    wanted -= count - below;
    count = below;
    std::swap(ranks, spare);
  }
}

}  // namespace

template <typename Real>
Real keep_best_candidates(ScoreCandidate<Real>* candidates, int64_t count, int64_t wanted) {
  using namespace scores;
  using Rank = decltype(rank_of(Real{}));
  constexpr int64_t kMost = candidate_capacity(kMostKept, kCpuTileBytes / sizeof(Real));
  Rank ranks[3][kMost];
  for (int64_t i = 0; i < count; ++i) ranks[0][i] = ranks[1][i] = rank_of(candidates[i].score);
  const Rank worst = select_rank(ranks[1], ranks[2], count, wanted);
  int64_t ties = wanted;
  for (int64_t i = 0; i < count; ++i) ties -= int64_t{ranks[0][i] > worst};
  Real cutoff = 0;
  int64_t kept = 0;
  for (int64_t i = 0; i < count; ++i) {
    candidates[kept] = candidates[i];
    if (ranks[0][i] == worst) [[unlikely]] {
      cutoff = candidates[kept].score;
      kept += int64_t{ties-- > 0};
    }
    kept += int64_t{ranks[0][i] > worst};
  }
  return cutoff;
}

template float keep_best_candidates(ScoreCandidate<float>*, int64_t, int64_t);
template double keep_best_candidates(ScoreCandidate<double>*, int64_t, int64_t);

}  // namespace attentile::cpu

namespace attentile::scores {

void run(const Validated& call, const CpuPlan& plan, std::byte* workspace,
         const cpu::Threads& threads) {
  const Problem& problem = call.problem();
  call.check_values(in_place);
  auto* const find = ATTENTILE_BUILD_FOR(plan.instruction_set, find_sparse_scores);
  if (problem.multiplies() && !find({problem, plan, workspace, threads})) {
    fail(Fault::invalid_argument,
         "out.row_offsets gives a row the wrong length; expected the offsets that "
         "attentile_sparse_scores_count wrote for the same inputs and options");
  }
  if (!problem.counts) return;
  int64_t total = problem.row_offsets.at<int64_t>(0) = 0;
  for (int64_t row = 1; row <= problem.rows(); ++row) {
    auto& offset = problem.row_offsets.at<int64_t>(row);
    offset = total = problem.top_k > 0 ? problem.top_k_offset(row) : total + offset;
  }
  if (call.entries() != nullptr) *call.entries() = total;
}

}  // namespace attentile::scores
