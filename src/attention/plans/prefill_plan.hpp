// How the GPU's prefill kernels take the sequences of a cache that have many queries. See
// docs/internals/prefill.md.
#pragma once

#include <cstdint>
#include <string>

#include "attention/gpu/prefill/work_list.hpp"
#include "attention/problem.hpp"
#include "base/target.hpp"
#include "base/workspace.hpp"

namespace attentile {

// A tensor's strides, as multiples of a unit in which every row's offset fits 32 bits.
struct RowUnits {
  uint32_t unit = 0;  // in bytes
  uint32_t outer = 0;
  uint32_t head = 0;
  uint32_t row = 0;
};

struct PrefillPlan {
  static constexpr int kFinishingBlocksPerMultiprocessor = 4;

  bool hopper = false;
  int tiles = 0;  // an index into the family's list in prefill_tiles.hpp
  cuda::prefill::Tiling tiling;
  RowUnits q;
  RowUnits k;
  RowUnits v;
  int64_t blocks = 0;
  int64_t finishing_blocks = 0;

  int64_t totals_offset = 0;
  int64_t entries_offset = 0;
  int64_t part_results_offset = 0;
  int64_t part_statistics_offset = 0;
};

// Besides what capabilities.cpp asks, there must be keys, and all rows must be whole vectors.
bool prefill_takes(const AttentionProblem& problem, const GpuTarget& target);

// For a problem that the kernels take. They leave the sequences of up
// to `most_decoded` queries to the decode kernel.
PrefillPlan plan_prefill(const AttentionProblem& problem, const GpuTarget& target, int most_decoded,
                         WorkspaceLayout& workspace);

std::string describe(const PrefillPlan& plan);

}  // namespace attentile
