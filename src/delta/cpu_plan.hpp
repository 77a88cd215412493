// How the CPU runs the delta rule: its tasks, their scratch memory, and the gradients' parts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cpu/runtime/threads.hpp"
#include "base/device_info.hpp"
#include "delta/problem.hpp"

namespace attentile {
namespace delta {

// The tokens whose rows are converted together. The backward pass keeps one state for each chunk.
inline constexpr int kCpuChunkTokens = 32;

// Where a worker's buffers lie, in elements. Each has a row for each token of a chunk, unless said.
struct CpuScratch {
  int64_t state_rows = 0;  // the key features, padded
  int64_t key_pitch = 0;
  int64_t value_pitch = 0;
  int64_t state_elements = 0;  // of its matrix, and of what its decays were rounded by

  int64_t zeros = 0;  // one row of either kind
  int64_t ones = 0;   // likewise
  int64_t spare = 0;  // likewise
  int64_t q = 0;
  int64_t k = 0;  // right after q
  int64_t decay = 0;
  int64_t decayed_k = 0;
  int64_t values = 0;  // for a whole segment, in the backward pass
  int64_t out = 0;     // or its gradient
  int64_t slab = 0;    // transposed: a column for each token, and a row for each feature
  int64_t state = 0;

  // The backward pass alone has these.
  int64_t grad_updates = 0;
  int64_t updates = 0;
  int64_t grad_q = 0;
  int64_t grad_k = 0;
  int64_t grad_decay = 0;
  int64_t grad_state = 0;      // two: the current one, and the one at the end of the chunk
  int64_t chunk_states = 0;    // one for each chunk of a segment
  int64_t segment_states = 0;  // one for each segment

  int64_t bytes = 0;
};

// A gradient to which several tasks contribute. Each writes a part, and the parts are then summed.
struct GradientParts {
  Layout DeltaOperands<Layout>::*layout = nullptr;
  void* DeltaData::*data = nullptr;
  Layout target;       // the caller's
  int64_t offset = 0;  // of the parts in the workspace
  BatchShape kept;     // the batch axes that the target has; size 1 on the others
  BatchShape summed;   // the other way round
  int64_t heads = 0;   // the target's
  int64_t parts_per_head = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  bool has_tokens = true;
};

}  // namespace delta

// A task is one slice of the columns of one head's state, for one sequence. The workspace starts
// with each worker's scratch memory.
struct CpuDeltaPlan {
  DeltaProblem problem;  // with the layouts of parts, where there are any
  InstructionSet instruction_set = InstructionSet::baseline;
  bool in_float64 = false;
  bool chunked = false;  // whole chunks take the chunked form, in place of the recurrence
  bool has_sum = false;  // the state has one more column, for linear attention's sum of keys
  int64_t heads = 0;     // the value heads, or the query heads if those are more
  int64_t slices = 1;
  int64_t slice_columns = 0;
  int64_t workers = 1;
  int64_t segment_chunks = 1;  // the backward pass keeps the states of so many chunks at once
  delta::CpuScratch scratch;
  int summed_count = 0;
  delta::GradientParts summed[8];
  int64_t workspace_bytes = 0;
};

// For values that have been checked. Returns whether anything overflowed.
bool run_delta(const CpuDeltaPlan& plan, const DeltaData& data, std::byte* workspace,
               const cpu::Threads& threads);

}  // namespace attentile
