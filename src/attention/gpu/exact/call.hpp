// A call as the kernels that redo its results see it: whole, and in the caller's own tensors,
// so that a gradient that was summed from parts is judged and computed as one.
#pragma once

#include "attention/gpu/launch_arguments.hpp"
#include "attention/packed/sequences.hpp"
#include "attention/query_record.hpp"

namespace attentile::cuda::exact {

struct Call {
  AttentionProblem problem;
  AttentionData data;
  ScoreModifiers modifiers;  // but for its bias and slopes, which are one slice's
  PageTable pages;
  // They narrow the search for visible keys. Only a call of one slice still has them all.
  Strided<const Range<int>> mask_bounding_ranges;
  Strided<const Range<int>> bias_bounding_ranges;
  varlen::Sequences sequences;  // if present, queries and keys are counted in the whole tensors
  Alarm alarm;

  // Backward only: one for each query of each head, and the keys that each group of those sees.
  QueryRecord* records;
  Range<int>* group_keys;
  double* slope_shares;  // for each query, if the slopes have a gradient
};

inline constexpr int kThreads = 128;

void launch_portable(const Call& call, int blocks, void* stream);
void launch_hopper(const Call& call, int blocks, void* stream);

}  // namespace attentile::cuda::exact
