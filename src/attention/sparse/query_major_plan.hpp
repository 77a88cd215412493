// How Hopper runs the lists that its other kernels leave, of single keys above all. A block keeps
// up to 64 rows of a list, and gathers its keys.
#pragma once

#include <array>
#include <string>

#include "attention/sparse/gathered_tiles.hpp"
#include "attention/sparse/list_tiling.hpp"

namespace attentile {

struct QueryMajorSparsePlan {
  struct ForwardTiles {
    int value_features;
    int resident_blocks;  // that the registers allow
  };
  static constexpr std::array<ForwardTiles, 3> kForwardTiles = {
      {{64, 4}, {128, 3}, {gathered_tiles::kMostFeatures, 2}}};

  bool forward = false;
  int tiles = 0;  // an index
  ListTiling tiling;
  bool evicts_first = false;  // the keys and values, from the L2 cache
};

Objection query_major_objection(const SparseAttentionProblem& problem, const GpuTarget& target);

QueryMajorSparsePlan plan_query_major(const SparseAttentionProblem& problem, const GpuInfo& gpu,
                                      SparseCommonPlan& common, WorkspaceLayout& workspace);

std::string describe(const QueryMajorSparsePlan& plan);

}  // namespace attentile
