// The kernels for each step of linear attention. All but the first run on Ampere and later.
#pragma once

#include "linear/sweep.hpp"

namespace attentile::cuda::linear_kernels {

void launch_hopper_sweep(const Sweep& sweep, void* stream);
void launch_portable_sweep(const Sweep& sweep, void* stream);
void launch(const SegmentScan& scan, void* stream);
void launch(const PartSum& sum, void* stream);
void launch(const RowFactors& factors, void* stream);
void launch(const DecayGradient& gradient, void* stream);

}  // namespace attentile::cuda::linear_kernels
