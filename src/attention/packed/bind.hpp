// Joins a frame's plan to a call's memory.
#pragma once

#include <cstddef>

#include "attention/packed/plan.hpp"
#include "attention/packed/slope_gradient.hpp"
#include "attention/packed/validate.hpp"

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
