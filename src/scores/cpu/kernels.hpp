// The entry point that is built once for each instruction set, and what it calls that is not.
#pragma once

#include <cstdint>

#include "base/cpu/runtime/each_build.hpp"
#include "scores/plan.hpp"

namespace attentile::cpu {

struct SparseScoresCall {
  const scores::Problem& problem;
  const scores::CpuPlan& plan;
  std::byte* workspace;
  const Threads& threads;
};

// A count leaves each row's own in the offset that ends the row. The other call returns whether
// every row had the length that the offsets gave it.
ATTENTILE_IN_EACH_BUILD(bool find_sparse_scores(const SparseScoresCall& call))

template <typename Real>
struct ScoreCandidate {
  Real score;
  int32_t column;
};

// Moves the best `wanted` of more than so many to the front, in their order, and returns the score
// of the worst of them. Real is float or double.
template <typename Real>
Real keep_best_candidates(ScoreCandidate<Real>* candidates, int64_t count, int64_t wanted);

}  // namespace attentile::cpu
