// How Hopper's latent kernels cut up a call whose queries list their keys. See
// docs/internals/latent.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "attention/capabilities.hpp"
#include "attention/plans/latent_plan.hpp"
#include "attention/sparse/gpu_common_plan.hpp"

namespace attentile {

// A task is a team's heads of one query, with that query's list.
struct ListedForwardPlan {
  // As in a LatentPlan. Threads gather all listed keys.
  static constexpr int cluster = 1;
  static constexpr int box_rows = 0;

  bool own_values = false;  // otherwise they are the keys' first features
  int teams = 0;
  int team_blocks = 1;
  int list_tasks = 1;   // for each list
  int whole_tasks = 0;  // the first ones, which the teams take in turn

  // The other tasks are laid end to end, and each team takes an equal run of their units.
  int task_units = 0;  // one for each tile of a full list, and one for starting and ending
  int cut_units = 0;
  int share = 1;
  int partial_rows = 0;

  int64_t reports_offset = 0;
  int64_t partials_offset = 0;

  int blocks() const { return teams * team_blocks; }
};

// Lists go through two kernels, a chunk at a time. The first computes dQ, and parks the weights and
// the scores' gradients in the workspace. The second adds their terms to the sums of dK and dV.
struct ListedBackwardPlan {
  static constexpr int kSlabColumns = 192;  // of the sums, that a block of the second kernel takes
  static constexpr int kSlabRowBlocks = 2;  // that it sums over before it adds

  bool own_values = false;
  int lists = 0;
  int chunk_lists = 0;
  int row_blocks = 0;  // of each list
  int tiles = 0;       // of a full list
  int list_parts = 1;  // for the second kernel, each of which takes an equal run of the tiles
  int key_slabs = 0;   // 0 without that gradient
  int value_slabs = 0;

  std::optional<KeyTermsPlan> terms;     // if the call is deterministic; a chunk has whole waves
  std::optional<int64_t> sorted_offset;  // otherwise the kernels read the caller's lists
  int64_t parked_offset = 0;

  int slabs() const { return key_slabs + value_slabs; }
};

using ListedLatentPlan = std::variant<ListedForwardPlan, ListedBackwardPlan>;

Objection latent_objection(const SparseAttentionProblem& problem, const GpuTarget& target);

ListedLatentPlan plan_listed_latent(const SparseAttentionProblem& problem, const GpuInfo& gpu,
                                    SparseCommonPlan& common, WorkspaceLayout& workspace);

std::string describe(const ListedLatentPlan& plan);

}  // namespace attentile
