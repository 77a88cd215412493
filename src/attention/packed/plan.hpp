// How packed sequences become a dense problem. See docs/varlen.md.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "attention/packed/problem.hpp"
#include "attention/packed/row_moves.hpp"
#include "attention/packed/tile_map.hpp"
#include "attention/plans/cpu_plan.hpp"
#include "attention/plans/gpu_plan.hpp"
#include "base/target.hpp"

namespace attentile {

struct MovedOperand {
  const char* name;
  void* AttentionData::*data;
  varlen::RowMove move;  // without its pointers
  bool is_result;
  bool in_place;
  int64_t offset;
};

// Offsets are into the workspace.
struct TileMapPlan {
  AttentionProblem dense;
  varlen::SideShape queries;
  varlen::SideShape keys;
  std::vector<MovedOperand> operands;
  std::string reason;  // why anything is copied

  int64_t sequences = 0;
  int64_t query_owners = 0;
  int64_t key_owners = 0;
  int64_t outcome = 0;
  int64_t key_ranges = 0;
  int64_t row_offsets = 0;  // for ALiBi
  int64_t row_slopes = 0;
  int64_t row_slope_gradients = 0;
  int64_t bytes = 0;  // the dense plan's workspace follows
};

template <typename DensePlan>
struct VarlenPlan {
  TileMapPlan packed_map;
  DensePlan dense;
  int64_t workspace_bytes = packed_map.bytes + dense.workspace_bytes;
};

using CpuVarlenPlan = VarlenPlan<CpuAttentionPlan>;
using GpuVarlenPlan = VarlenPlan<GpuAttentionPlan>;

std::variant<CpuVarlenPlan, GpuVarlenPlan> plan_call(const VarlenProblem& problem,
                                                     const Target& target);

std::string describe(const VarlenProblem& problem);
std::string describe(const TileMapPlan& plan);

template <typename DensePlan>
std::string describe(const VarlenPlan<DensePlan>& plan) {
  return describe(plan.dense) + describe(plan.packed_map);
}

}  // namespace attentile
