// How Hopper's dense kernels run a call whose lists are of whole tiles.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "attention/capabilities.hpp"
#include "attention/plans/hopper_plan.hpp"
#include "attention/sparse/gpu_common_plan.hpp"
#include "attention/sparse/problem.hpp"

namespace attentile {

// Offsets are into the workspace.
struct BlocksLaunch {
  // A work that starts before so many others has time to end, however long it is.
  static constexpr int kMostOrderedWorks = 8192;

  HopperLaunch dense;  // it has no counter
  // So many of the last works are put in order first; none if each has a block to itself.
  int ordered_works = 0;
  int64_t order_offset = 0;
  int64_t state_offset = 0;
};

// The ListedWorks of the query-major kernel, and their chunks.
struct ChunkListsPlan {
  int heads = 0;  // those of the lists, or of the queries if each hides other keys
  bool pairs_heads = false;
  int tiles_per_block = 0;
  int capacity = 0;  // chunks for each work; an even number
  int64_t works_offset = 0;
  int64_t chunks_offset = 0;
};

struct BlocksPlan {
  Pass pass = Pass::forward;
  // The problem's, but a block that has all the tokens is rounded up to whole tiles.
  int block_queries = 0;
  int block_keys = 0;
  std::optional<BlocksLaunch> query_major;  // the forward pass, or dQ alone
  ChunkListsPlan chunk_lists;
  std::optional<BlocksLaunch> key_major;
  // Its works start wherever in their queries the others are, which changes the order of the sums.
  bool rotates_runs = false;
};

Objection blocks_objection(const SparseAttentionProblem& problem, const GpuTarget& target);

BlocksPlan plan_blocks(const SparseAttentionProblem& problem, const GpuInfo& gpu,
                       SparseCommonPlan& common, WorkspaceLayout& workspace);

std::string describe(const BlocksPlan& plan);

}  // namespace attentile
