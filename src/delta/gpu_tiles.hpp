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

// A block of the token kernels holds a slice of a state: all rows, in 1, 2 or 4 patches, of some
// columns. It reads a batch of tokens at a time.
inline constexpr int kTokenThreads = 128;
inline constexpr int kSliceColumns = 32;
inline constexpr int kPatchRows = 64;
inline constexpr int kBatchTokens = 8;

// The backward kernel has no form for one patch.
constexpr int patches_of(int64_t key_features, bool backward) {
  if (key_features > 2 * kPatchRows) return 4;
  return key_features > kPatchRows || backward ? 2 : 1;
}

// How many states the backward kernel keeps of each slice: one for each bit of a batch's number,
// the initial state, and the gradient.
ATTENTILE_HOST_DEVICE constexpr int checkpoints_of(int64_t tokens) {
  int count = 2;
  while (int64_t{kBatchTokens} << (count - 2) < tokens) ++count;
  return count;
}

}  // namespace attentile::delta
