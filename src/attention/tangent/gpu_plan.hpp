// How attention's tangents are found on a GPU.
#pragma once

#include <optional>
#include <vector>

#include "attention/plans/gpu_plan.hpp"

namespace attentile {

struct GpuTangentPlan {
  // The call's own tensors, or their tangents, as the kernel sees them.
  struct Side {
    AttentionProblem staged;
    std::vector<StagedOperand> copies;
    PortableAttentionPlan portable;  // has only the splits of float32
  };

  bool of_scores = false;
  std::optional<CommonGpuPlan> common;  // absent if there is no result
  Side primal;
  Side tangent;
  std::optional<HopperLaunch> hopper;  // of an entry in hopper_tiles.hpp
  int64_t centres_offset = 0;          // for Hopper: a float for each row
  PortableLaunch launch;               // otherwise, of an entry in tiles.hpp
  int64_t workspace_bytes = 0;
};

}  // namespace attentile
