// The plan of the GPU's token kernels. They take what the chunked kernels leave or flag, or else
// the whole call.
#pragma once

#include <cstdint>

#include "base/device_info.hpp"
#include "base/workspace.hpp"
#include "delta/problem.hpp"

namespace attentile {
namespace delta {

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

// How many blocks of the forward kernel a multiprocessor holds.
constexpr int resident_token_blocks(int patches) { return patches <= 2 ? 5 : 2; }

// Of the forward kernel: one for each slice of each head of each sequence.
int64_t token_tasks(const DeltaProblem& problem);

}  // namespace delta

struct TokenPlan {
  int64_t blocks = 0;
  int ahead = 0;               // a task prefetches the state of the task this many on, unless 0
  int64_t scratch_offset = 0;  // of the backward kernel's checkpoints
};

TokenPlan plan_token_forward(const DeltaProblem& problem, const GpuInfo& gpu, bool after_chunks);

// The checkpoints may take `spare_bytes` without making the workspace larger.
TokenPlan plan_token_backward(const DeltaProblem& problem, const GpuInfo& gpu, int64_t spare_bytes,
                              WorkspaceLayout& workspace);

}  // namespace attentile
