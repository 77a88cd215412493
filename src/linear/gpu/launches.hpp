// The kernels for each step of linear attention.
#pragma once

#include "linear/sweep.hpp"

namespace attentile::cuda::linear_kernels {

// For Hopper: the first two in bfloat16, and the third in the other types.
void launch_ring_sweep(const Sweep& sweep, void* stream);
void launch_span_decay_gradient(const DecayGradient& gradient, void* stream);
void launch_group_sweep(const Sweep& sweep, void* stream);

// For Ampere and later.
void launch_portable_sweep(const Sweep& sweep, void* stream);
void launch(const SegmentScan& scan, void* stream);
void launch(const PartSum& sum, void* stream);
void launch(const RowFactors& factors, void* stream);
void launch(const DecayGradient& gradient, void* stream);
void launch(const PackedLayout& layout, void* stream);
void launch(const PackedLeftovers& step, void* stream);

}  // namespace attentile::cuda::linear_kernels
