// The part of a GPU's plan for listed keys that every kernel family shares: what runs before and
// after the family's own kernels.
#pragma once

#include <cstdint>
#include <optional>

#include "attention/plans/gpu_common_plan.hpp"
#include "attention/plans/sum_upkeep.hpp"
#include "attention/sparse/problem.hpp"

namespace attentile {

// For each block of keys, the blocks of queries that list it. A matrix is all the lists of one head
// of the indices, and batch items that share their indices share their matrices.
struct InverseListsPlan {
  int64_t matrices = 0;
  int64_t chunks = 0;  // runs of a matrix's lists, each of which one block of threads inverts
  int64_t counts_offset = 0;
  int64_t totals_offset = 0;
  int64_t runs_offset = 0;
  int64_t query_blocks_offset = 0;
  std::optional<int64_t> entries_offset;
};

// A family's plan gets this with `dense` filled in, and sets what else it needs. Offsets are into
// the workspace.
struct SparseCommonPlan {
  // Its head_groups start as the runs of query heads that share their keys, values and lists.
  CommonGpuPlan dense;

  // The rest is for the backward pass.
  std::optional<SumUpkeepPlan> upkeep;  // for launch_backward_preparation

  // Otherwise the inverse lists are made only if the exact route needs them.
  bool reads_inverse_lists = false;
  bool reads_inverse_entries = false;
  InverseListsPlan inverse;

  // The family adds dK and dV up in the KeySums, and does not store them for each group of heads.
  bool sums_keys = false;
  int64_t key_sums_offset = 0;
  int64_t value_sums_offset = 0;
  int64_t sum_bytes = 0;  // of both, which are neighbours
};

}  // namespace attentile
