// How attention's tangents are found on the CPU.
#pragma once

#include <cstdint>

#include "attention/plans/cpu_plan.hpp"

namespace attentile {

// The panels of scores that a worker holds at once.
enum class TangentPanel : uint8_t {
  weights,
  logit_tangents,
  cap_slopes,
  spare,
  gradients,  // these three only for the scores' tangents
  cap_slope_tangents,
  dropout_gains,
  count
};

struct CpuTangentPlan {
  bool of_scores = false;
  // The blocks are the backward pass's, which rounds its logits as the forward pass does. The two
  // plans differ only in where a worker's scratch holds q, k and v.
  CpuAttentionPlan primal;
  CpuAttentionPlan tangent;

  // Further offsets in a worker's scratch.
  int64_t panels = 0;
  int64_t sums = 0;    // of a segment of keys, as panels
  int64_t totals = 0;  // as rows, with a spare one after them

  int64_t workspace_bytes = 0;
};

}  // namespace attentile
