// The passes around the dense kernels.
#pragma once

#include "core/varlen/frame.hpp"
#include "core/varlen/row_moves.hpp"
#include "core/varlen/slope_gradient.hpp"

namespace attentile::cuda {

// Places the sequences, and fills in the tiles' owners and the key ranges.
void launch_frame_layout(const varlen::Frame& frame, void* stream);

void launch_gather(const varlen::Frame& frame, const varlen::RowMoves& inputs, void* stream);
void launch_delivery(const varlen::Frame& frame, const varlen::RowMoves& results, void* stream);
void launch_slope_totals(const varlen::Frame& frame, const varlen::SlopeGradient& gradient,
                         void* stream);

}  // namespace attentile::cuda
