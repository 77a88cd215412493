// The sizes that the delta rule's GPU plans and kernels must agree on.
#pragma once

#include "delta/problem.hpp"

namespace attentile::delta {

inline constexpr int kChunkTokens = 64;

// How many zeros a family of chunked kernels finds in Call::counters.
inline constexpr int kCounters = 256;

// At least as many as the sequences of a launch have.
inline int64_t chunk_bound(const DeltaProblem& problem) {
  if (!problem.packed()) return problem.sequences * ceil_div<int64_t>(problem.tokens, kChunkTokens);
  const int64_t filled = smaller(problem.sequences, problem.tokens);
  return (problem.tokens + filled * (kChunkTokens - 1)) / kChunkTokens;
}

}  // namespace attentile::delta
