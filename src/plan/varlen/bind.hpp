// Joins a frame's plan to a call's memory.
#pragma once

#include <cstddef>

#include "core/varlen/slope_gradient.hpp"
#include "plan/varlen/plan.hpp"
#include "plan/varlen/validate.hpp"

namespace attentile {

struct BoundFrame {
  varlen::Frame frame;
  varlen::RowMoves inputs;
  varlen::RowMoves results;
  AttentionData dense;
  varlen::SlopeGradient slope_gradient{};
};

BoundFrame bind_frame(const ValidatedVarlen& call, const FramePlan& plan, std::byte* workspace);

}  // namespace attentile
