// How the lists are shared out where a block keeps some rows of one, while its keys pass by.
#pragma once

#include <cstdint>

#include "attention/sparse/gpu_common_plan.hpp"

namespace attentile {

struct ListTiling {
  int tile_rows = 0;
  int row_tiles = 1;  // of each list
  // In the forward pass, few lists are each cut into parts, whose results a second kernel joins.
  int splits = 1;
  int split_positions = 0;
  int64_t totals_offset = 0;
  int64_t outputs_offset = 0;

  ListTiling() = default;
  ListTiling(const SparseAttentionProblem& problem, int rows)
      : tile_rows(rows),
        row_tiles(static_cast<int>(ceil_div<int64_t>(list_rows(problem), rows))),
        split_positions(static_cast<int>(list_positions(problem))) {}

  // Into at most so many parts, each of whole steps.
  void split(const SparseAttentionProblem& problem, const SparseCommonPlan& common, int64_t parts,
             int64_t step_keys, WorkspaceLayout& workspace) {
    constexpr int64_t kMostSplits = 128;
    if (parts <= 1) return;
    const int64_t positions = list_positions(problem);
    split_positions =
        static_cast<int>(round_up(ceil_div(positions, smaller(parts, kMostSplits)), step_keys));
    splits = static_cast<int>(ceil_div<int64_t>(positions, split_positions));
    const int64_t rows = common.dense.items * problem.dense.query_heads * problem.dense.queries;
    totals_offset = workspace.reserve({rows, splits, 2, sizeof(float)});
    outputs_offset = workspace.reserve({rows, splits, problem.dense.value_features, sizeof(float)});
  }
};

}  // namespace attentile
