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
  BatchShape batch;      // of the matrices
  Layout runs;           // over the call's own batch
  int64_t matrices = 0;  // 0 if neither dK nor dV is wanted
  int64_t chunks = 0;    // runs of a matrix's lists, each of which one block of threads inverts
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

// Additions to the KeySums in an order that never changes. A kernel writes what each list adds to
// each of its keys into the workspace, for one wave of lists at a time: see gpu/key_terms.hpp.
struct KeyTermsPlan {
  int64_t wave_lists = 0;
  int64_t offset = 0;
};

KeyTermsPlan plan_key_terms(const SparseAttentionProblem& problem, const GpuInfo& gpu,
                            SparseCommonPlan& plan, WorkspaceLayout& workspace);

// Reserves what the family has asked for, and the inverse lists in any case.
void plan_key_gradient_passes(const SparseAttentionProblem& problem, const GpuInfo& gpu,
                              SparseCommonPlan& plan, WorkspaceLayout& workspace);

// The keys of one list, void ones included. A position counts them in the order of the entries.
inline int64_t list_positions(const SparseAttentionProblem& problem) {
  return problem.lists.entries * problem.lists.block_keys;
}

// The rows that share a list, its keys and its values.
inline int64_t list_rows(const SparseAttentionProblem& problem) {
  return problem.group_heads() * problem.lists.block_queries;
}

// The lists of one launch, each counted once for every group of heads that uses it.
inline int64_t count_lists(const SparseAttentionProblem& problem, const SparseCommonPlan& plan) {
  return plan.dense.items * (problem.dense.query_heads / problem.group_heads()) *
         problem.query_blocks();
}

}  // namespace attentile
