// The plan of a call of sparse scores on either kind of device.
#pragma once

#include "base/planning.hpp"
#include "scores/problem.hpp"

namespace attentile::scores {

// A buffer in the workspace, with a matrix for each of some items.
struct StandIn {
  int64_t offset = 0;
  Layout layout;

  ATTENTILE_HOST_DEVICE MatrixBatch in(std::byte* workspace) const {
    return {workspace + offset, layout};
  }
};

struct CpuPlan {
  InstructionSet instruction_set = InstructionSet::baseline;
  int64_t workers = 1;
  // f(k), transposed: a row is one tile of keys, as [feature, key].
  MatrixItems key_items;
  StandIn keys;
  // A worker's scratch memory holds f(q) for one tile, and then its rows' candidates.
  int64_t scratch_offset = 0;
  int64_t scratch_bytes = 0;
  int64_t query_pitch = 0;
  int64_t workspace_bytes = 0;
};

struct GpuPlan {
  // q or k as the tensor cores take it: mapped, padded, and if it is float32, split.
  struct Input {
    const char* reason = nullptr;  // null if the kernel reads the caller's memory
    MatrixItems items;
    StandIn rows;
    StandIn magnitudes;
  };

  const char* hopper_objection = nullptr;
  Input q;
  Input k;
  int64_t padded_features = 0;
  int64_t tile_queries = 0;
  int64_t tiles = 0;
  int64_t blocks = 0;
  int64_t candidates_offset = 0;
  int64_t scan_offset = 0;  // for the scan that turns counts into offsets
  int64_t workspace_bytes = 0;
};

ATTENTILE_DECLARE_PLANS(Validated, Problem, CpuPlan, GpuPlan);

}  // namespace attentile::scores
