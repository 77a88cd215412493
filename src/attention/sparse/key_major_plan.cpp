#include "attention/sparse/key_major_plan.hpp"

#include "base/failure.hpp"
#include "base/planning.hpp"

namespace attentile {
namespace {

using Plan = KeyMajorSparsePlan;
using Problem = SparseAttentionProblem;

constexpr int kNarrowTileKeys = gathered_tiles::kRows;
constexpr int64_t kMostCount = int64_t{1} << 30;  // of anything that a kernel numbers

int backward_tiles_of(const Problem& problem) {
  const int narrow = gathered_tiles::narrow_backward_tiles(problem.dense);
  return narrow == 0 && problem.lists.block_keys > kNarrowTileKeys ? 2 : narrow;
}

int tile_keys_of(const Problem& problem) {
  if (problem.dense.pass == Pass::backward)
    return gathered_tiles::kBackwardTiles.at(backward_tiles_of(problem)).keys;
  return problem.lists.block_keys > kNarrowTileKeys ? 2 * kNarrowTileKeys : kNarrowTileKeys;
}

int64_t parts_of(const Problem& problem) {
  return ceil_div<int64_t>(problem.lists.block_keys, tile_keys_of(problem));
}

int64_t partial_columns_of(const Problem& problem) {
  return round_up<int64_t>(problem.dense.value_features, 32);
}

// The rows that pass by a tile of keys, for one list.
int64_t passing_rows(const Problem& problem) { return problem.lists.entries * list_rows(problem); }

// The lists whose partial results the workspace holds.
int64_t wave_lists_of(const Problem& problem) {
  constexpr int64_t kWaveBytes = int64_t{256} << 20;
  const int64_t row_bytes = 2 * (partial_columns_of(problem) + int64_t{sizeof(float)});
  return kWaveBytes / row_bytes / parts_of(problem) / passing_rows(problem);
}

// Of the whole call.
double count_passing_rows(const Problem& problem) {
  const AttentionProblem& dense = problem.dense;
  return work_of(dense.batch.count(), dense.query_heads, problem.query_blocks(),
                 problem.lists.block_queries, problem.lists.entries, parts_of(problem));
}

Objection speed_objection(const Problem& problem) {
  // A row that passes by a tile of keys costs as much as 3 gathered keys do in the forward pass,
  // and as 1 in the backward pass. There the portable kernels are faster for blocks of 16 x 16.
  const bool forward = problem.dense.pass == Pass::forward;
  const int64_t keys = smaller<int64_t>(problem.lists.block_keys, tile_keys_of(problem));
  const int64_t rows = smaller<int64_t>(list_rows(problem), gathered_tiles::kRows);
  if (keys < (forward ? 3 : 1) * rows || (keys <= 16 && rows > 12))
    return Objection("a list serves many rows, and its blocks have few keys");
  const int64_t lists =
      forward ? smaller(problem.query_blocks(), wave_lists_of(problem)) : problem.query_blocks();
  if (work_of(lists, problem.lists.entries) < work_of(4, problem.key_blocks()))
    return Objection("few lists name each block of keys");
  constexpr int64_t kLeastKeys = 1 << 19;  // that make up for two more launches
  if (forward && count_passing_rows(problem) * work_of(keys) < work_of(rows, kLeastKeys))
    return Objection("the call is small");
  return {};
}

void plan_windows(const Problem& problem, const GpuInfo& gpu, int64_t matrices, Plan& plan) {
  // Enough rows to make up for loading the keys and adding their gradients, unless the card would
  // then have too few tasks to end evenly.
  const bool forward = problem.dense.pass == Pass::forward;
  const int64_t most_lists = forward ? wave_lists_of(problem) : kMostCount / passing_rows(problem);
  const int64_t lists = matrices * problem.query_blocks();
  const double launch_rows =
      work_of(forward ? smaller(lists, most_lists) : lists, passing_rows(problem), plan.parts);
  constexpr double kLeastTaskRows = 256;
  constexpr double kMostTaskRows = 4096;
  constexpr int kTasksPerMultiprocessor = 8;
  const double even_rows = launch_rows / work_of(kTasksPerMultiprocessor, gpu.multiprocessors);
  const auto task_rows = static_cast<int64_t>(clamped(even_rows, kLeastTaskRows, kMostTaskRows));
  plan.task_entries = static_cast<int>(ceil_div(task_rows, list_rows(problem)));
  // An average block of keys gets three quarters of a task, so that few need a second.
  const int64_t wanted =
      ceil_div(3 * problem.key_blocks() * plan.task_entries, 4 * problem.lists.entries);
  const int64_t windows = ceil_div(problem.query_blocks(), smaller(wanted, most_lists));
  plan.window_lists = static_cast<int>(ceil_div(problem.query_blocks(), windows));
  plan.matrix_windows =
      static_cast<int>(ceil_div<int64_t>(problem.query_blocks(), plan.window_lists));
  plan.windows = static_cast<int>(matrices * plan.matrix_windows);
  const int64_t entries = plan.window_lists * problem.lists.entries;
  plan.window_tasks =
      static_cast<int>(smaller(problem.key_blocks() + entries / plan.task_entries, entries));
}

void plan_waves(const Problem& problem, Plan& plan, WorkspaceLayout& workspace) {
  const int64_t waves = ceil_div<int64_t>(plan.windows, wave_lists_of(problem) / plan.window_lists);
  plan.wave_windows = static_cast<int>(ceil_div<int64_t>(plan.windows, waves));
  plan.partial_columns = static_cast<int>(partial_columns_of(problem));
  const int64_t rows = passing_rows(problem) * plan.parts * plan.window_lists * plan.wave_windows;
  plan.totals_offset = workspace.reserve({rows, 2, sizeof(float)});
  plan.partials_offset = workspace.reserve({rows, plan.partial_columns, 2});
}

}  // namespace

Objection key_major_objection(const Problem& problem, const GpuTarget& target) {
  const AttentionProblem& dense = problem.dense;
  if (Objection found = gathered_tiles::objection(dense)) return found;
  constexpr int64_t kLeastBlockKeys = 8;
  if (problem.lists.block_keys < kLeastBlockKeys)
    return Objection("a block has fewer than ", kLeastBlockKeys, " keys");
  if (problem.key_blocks() > Plan::kMostKeyBlocks)
    return Objection("there are more than ", int64_t{Plan::kMostKeyBlocks}, " blocks of keys");
  if (wave_lists_of(problem) == 0 ||
      count_passing_rows(problem) > work_of(kMostCount, list_rows(problem)))
    return Objection("the lists are too long");
  return target.forced_family == "sm90" ? Objection() : speed_objection(problem);
}

KeyMajorSparsePlan plan_key_major(const Problem& problem, const GpuInfo& gpu,
                                  SparseCommonPlan& common, WorkspaceLayout& workspace) {
  Plan plan;
  plan.tile_keys = tile_keys_of(problem);
  plan.parts = static_cast<int>(parts_of(problem));
  plan_windows(problem, gpu, count_lists(problem, common) / problem.query_blocks(), plan);
  plan.entries_offset =
      workspace.reserve({plan.windows, plan.window_lists, problem.lists.entries, sizeof(int32_t)});
  plan.tasks_offset = workspace.reserve({plan.windows, plan.window_tasks, sizeof(KeyMajorTask)});
  const AttentionProblem& dense = problem.dense;
  if (dense.pass == Pass::forward) {
    plan_waves(problem, plan, workspace);
    return plan;
  }
  plan.backward_tiles = backward_tiles_of(problem);
  common.sums_keys = true;
  if (dense.layouts.grad_q.present()) {
    reserve_query_sums(dense, round_up<int64_t>(dense.key_features, 32) * int64_t{sizeof(float)},
                       common.dense, workspace);
  }
  return plan;
}

std::string describe(const KeyMajorSparsePlan& plan) {
  std::string text =
      concatenate("kernel: cuda sm90 (key-major)\ntiles: ", plan.tile_keys, " keys, for up to ",
                  plan.task_entries, " entries from a window of ", plan.window_lists, " lists\n");
  if (plan.wave_windows > 0)
    text += concatenate("waves: ", ceil_div(plan.windows, plan.wave_windows), "\n");
  return text;
}

}  // namespace attentile
