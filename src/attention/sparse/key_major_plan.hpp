// How Hopper runs a call whose lists each serve a few rows, and name blocks of keys. Those rows
// would take far less time than fetching their keys. So a block of threads keeps a block of keys,
// and gathers the rows that list it.
#pragma once

#include <cstdint>
#include <string>

#include "attention/sparse/gathered_tiles.hpp"
#include "attention/sparse/gpu_common_plan.hpp"

namespace attentile {

struct KeyMajorSparsePlan {
  static constexpr int kMostKeyBlocks = 1 << 15;  // whose counters fit in shared memory

  int backward_tiles = -1;  // an index; negative in the forward pass
  int tile_keys = 0;
  int parts = 1;  // tiles in a block of keys

  // A window is a run of one matrix's lists. Its entries are sorted by their blocks of keys, and
  // then cut into tasks. Blocks that run at the same time thus find their rows in the L2 cache.
  int window_lists = 0;
  int matrix_windows = 0;
  int windows = 0;
  int task_entries = 0;  // at most
  int window_tasks = 0;  // at most
  int64_t entries_offset = 0;
  int64_t tasks_offset = 0;

  // The forward pass leaves a partial result for each row and tile of keys, for a wave of windows
  // at a time.
  int wave_windows = 0;
  int partial_columns = 0;
  int64_t totals_offset = 0;
  int64_t partials_offset = 0;
};

// Some neighbours among a window's sorted entries, which all name one block of keys.
struct alignas(16) KeyMajorTask {
  int key_block;
  int first;
  int entries;  // 0 after the window's last task
};

Objection key_major_objection(const SparseAttentionProblem& problem, const GpuTarget& target);

KeyMajorSparsePlan plan_key_major(const SparseAttentionProblem& problem, const GpuInfo& gpu,
                                  SparseCommonPlan& common, WorkspaceLayout& workspace);

std::string describe(const KeyMajorSparsePlan& plan);

}  // namespace attentile
